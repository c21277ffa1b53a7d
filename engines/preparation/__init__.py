"""What is done once for a checkpoint on this machine: choosing its path, and earning its precision."""
