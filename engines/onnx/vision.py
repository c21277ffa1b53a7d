"""The vision graph: ours, which takes tiles, or Microsoft's, which takes all crops of an image."""

import numpy as np

from sightserve.engines.errors import EngineError
from sightserve.engines.onnx.config import Vision, refusal
from sightserve.engines.onnx.sessions import Session
from sightserve.engines.onnx.tensors import Array
from sightserve.engines.tiles import Floats, Tile

PUBLISHED_CROPS = 17  # what Microsoft's own runtime always feeds


class VisionStage:
    def __init__(self, session: Session, spec: Vision) -> None:
        self.session, self._spec = session, spec
        pixels, sizes = spec.inputs.pixel_values, spec.inputs.image_sizes
        if strays := set(session.inputs) - {sizes} ^ {pixels}:
            raise refusal("model.vision.inputs", f"it and {spec.filename} disagree on '{min(strays)}'")
        if spec.outputs.image_features not in session.outputs:
            raise refusal("model.vision.outputs", f"{spec.filename} has no '{spec.outputs.image_features}'")
        self.by_tile = sizes not in session.inputs

    def encode(self, tile: Tile) -> Floats:
        session, names = self.session, self._spec.inputs
        pixels = tile.pixel_values()
        feeds: dict[str, Array] = {names.pixel_values: pixels}
        if not self.by_tile:
            fillers = max(PUBLISHED_CROPS - len(pixels), 0)
            feeds[names.pixel_values] = np.pad(pixels, [(0, fillers), (0, 0), (0, 0), (0, 0)])[None]
            feeds[names.image_sizes] = np.array([tile.canvas])
        feeds = {name: session.conform(name, array) for name, array in feeds.items()}
        (features,) = session.runtime.run([self._spec.outputs.image_features], feeds, session.run_options)
        rows: Floats = features.reshape(-1, features.shape[-1]).astype(np.float32)
        if len(rows) != tile.num_rows:
            raise EngineError(f"The vision graph gave {len(rows)} embeddings where {tile.num_rows} were due.")
        return rows
