"""Table layouts: which columns have which roles, and how rows become events."""
