"""Tool calls, in the syntax of the model's chat template or, for any other model, in one of our own."""
