"""Filters parsed rows, and maps their paths to events, impressions and clicks."""
