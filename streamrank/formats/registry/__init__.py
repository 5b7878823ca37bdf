"""Records in Schema Registry framing. Avro and Protobuf import optional libraries."""
