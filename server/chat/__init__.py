"""OpenAI's chat completions: the request, its translation for the engine, and the replies."""
