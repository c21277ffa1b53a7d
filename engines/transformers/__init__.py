"""The general family: any model that transformers has classes for, as one more runner."""

import os

# transformers would otherwise fetch kernels from the hub and run them.
os.environ["USE_HUB_KERNELS"] = "0"
