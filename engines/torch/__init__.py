"""The networks, each defined once, and the runner that executes them in torch."""
