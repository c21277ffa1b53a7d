"""OpenAI's completions of plain text."""
