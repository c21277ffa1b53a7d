"""Writes the torch networks as ONNX stages. Runs in a process of its own: see `exports`."""
