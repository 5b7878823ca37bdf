"""The input source: fetches record batches and unpacks them into columns."""
