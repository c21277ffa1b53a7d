"""What the three APIs share: their options, the way to the engine, and the answers that come back."""
