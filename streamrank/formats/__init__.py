"""Deserializers, table layouts and message encoders. No module here does I/O."""
