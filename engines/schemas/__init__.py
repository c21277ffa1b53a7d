"""JSON schemas as people write them, made into ones that a grammar can hold an answer to."""
