"""What earlier releases wrote must go on opening. Never regenerate the folders in `stored/`."""

from pathlib import Path

import pytest
from PIL import Image
from serving import image, logprobs, text

STORED = Path(__file__).parent / "stored"


def test_export_format_1(serve):
    """A tiny seeded Idefics3. The logprobs are what transformers gave on its checkpoint."""
    picture = Image.frombytes("RGB", (16, 16), bytes(range(256)) * 3)
    with serve(STORED / "export-format-1") as server:
        reply = server.ask([image(picture), text("Hi")], max_tokens=4, logprobs=True)
    assert logprobs(reply) == pytest.approx([-1.8455, -2.1715, -1.541, -0.9426], abs=0.002)
