"""Files of requests, answered whenever the engine is free, and once only whatever befalls the server."""
