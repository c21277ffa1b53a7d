"""Tool calls, for any model: the grammar writes them, so no chat template needs to know of tools."""
