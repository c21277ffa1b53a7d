"""What users store: a SQLite database of facts, and a plain file for each upload or result."""
