"""Presets: each TOML file is a config file that its name selects."""
