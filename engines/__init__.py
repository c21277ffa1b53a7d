"""Everything between a prompt and the events of its answer. `contract` is the way in."""
