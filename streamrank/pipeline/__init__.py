"""The stages from input records to output messages: decode, count and publish. No I/O."""
