"""One `Engine` over several, each a replica of a Ray Serve deployment."""
