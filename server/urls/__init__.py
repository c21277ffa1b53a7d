"""Media that a request names by URL."""
