"""Phi-3's text models."""

from sightserve.engines.families.base import Family


class Phi3(Family):
    stop_tokens = ("<|end|>", "<|endoftext|>")  # the configs name a token that does not end a turn
