"""The state topic, which makes processing exactly-once."""
