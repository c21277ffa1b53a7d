"""Getting a model from Hugging Face, or from what was downloaded earlier."""

import os

# All are read once, when the library is first imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_XET_TELEMETRY_ENABLED"] = "0"
os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # `failures` says what went wrong, in plainer words
