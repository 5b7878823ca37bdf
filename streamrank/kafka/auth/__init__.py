"""TLS and SASL authentication of Kafka clients."""
