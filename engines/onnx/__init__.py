"""The staged ONNX Runtime pipeline, and the export of checkpoints to it."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, when the runtime is first imported
