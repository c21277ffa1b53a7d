"""The staged ONNX Runtime pipeline, and the export of checkpoints to it."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, when the runtime is first imported
os.environ.pop("ORT_LOAD_CONFIG_FROM_MODEL", None)  # with which a graph could set what its config may not
