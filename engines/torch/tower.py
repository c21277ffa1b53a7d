"""The vision network: a transformer over patches, then a merge and a projector. CLIP and SigLIP alike."""

from typing import cast

import torch
from torch import Tensor, nn

from sightserve.engines.errors import StartupError
from sightserve.engines.families.base import TowerSpec
from sightserve.engines.torch.kernels import ACTIVATIONS, Kernels, Norm, Role
from sightserve.engines.torch.weights import Weights


def _layer_norm(name: str, spec: TowerSpec, weights: Weights, kernels: Kernels) -> Norm:
    return Norm(
        kernels.place(weights[f"{name}.weight"]), kernels.place(weights[f"{name}.bias"]), spec.norm_eps
    )


class TowerLayer(nn.Module):
    def __init__(self, name: str, spec: TowerSpec, weights: Weights, kernels: Kernels) -> None:
        super().__init__()
        self.attend, self.num_heads = kernels.attend_to_all, spec.num_heads
        first, second = (_layer_norm(f"{name}.layer_norm{n}", spec, weights, kernels) for n in (1, 2))
        qkv = weights.linear(*(f"{name}.self_attn.{x}_proj" for x in "qkv"))
        self.qkv = kernels.linear(Role.TOWER, *qkv, norm=first)
        self.out = kernels.linear(Role.TOWER, *weights.linear(f"{name}.self_attn.out_proj"))
        self.up = kernels.linear(Role.TOWER, *weights.linear(f"{name}.mlp.fc1"), spec.activation, second)
        self.down = kernels.linear(Role.TOWER, *weights.linear(f"{name}.mlp.fc2"))

    def forward(self, x: Tensor) -> Tensor:
        x = self.out(self.attend(self.qkv(x), self.num_heads), residual=x)
        return cast(Tensor, self.down(self.up(x), residual=x))


class Tower(nn.Module):
    def __init__(self, spec: TowerSpec, weights: Weights, kernels: Kernels) -> None:
        super().__init__()
        if spec.activation not in ACTIVATIONS:
            raise StartupError(f"The vision activation '{spec.activation}' is not supported.")
        self.spec, root = spec, spec.prefix

        def norm(name: str | None) -> nn.Module:
            return _layer_norm(f"{root}.{name}", spec, weights, kernels) if name else nn.Identity()

        def vectors(*names: str) -> Tensor | None:
            return (
                nn.Buffer(kernels.place(torch.stack([weights[n].flatten() for n in names])))
                if names
                else None
            )

        # A convolution whose stride is its size is a linear layer on patches.
        weight, bias = weights.linear(f"{root}.embeddings.patch_embedding")
        self.embed_patches = kernels.fuse(kernels.linear(Role.TOWER_EDGE, weight.flatten(1), bias))
        self.class_token = vectors(f"{root}.{spec.class_token}") if spec.class_token else None
        self.positions = nn.Buffer(kernels.place(weights[f"{root}.embeddings.position_embedding.weight"]))
        layers = [
            TowerLayer(f"{root}.encoder.layers.{i}", spec, weights, kernels) for i in range(spec.num_layers)
        ]
        self.transformer = nn.Sequential(
            norm(spec.first_norm), kernels.fuse(nn.Sequential(*layers)), norm(spec.last_norm)
        )
        self.separators = vectors(*spec.separators)
        projector = nn.Sequential()
        for name in spec.projector:
            activation = None if name == spec.projector[-1] else "gelu"
            projector.append(kernels.linear(Role.TOWER_EDGE, *weights.linear(name), activation))
        self.projector = kernels.fuse(projector)

    def forward(self, pixel_values: Tensor) -> Tensor:
        """[tiles, 3, size, size] -> [tiles, rows, hidden]"""
        patch, merge = self.spec.patch_size, self.spec.merge
        tiles, side = pixel_values.shape[0], self.spec.tile_size // patch
        x = pixel_values[..., : side * patch, : side * patch].reshape(tiles, 3, side, patch, side, patch)
        x = self.embed_patches(
            x.permute(0, 2, 4, 1, 3, 5).reshape(tiles, side**2, -1)
        )  # [tiles, patches, width]
        if self.class_token is not None:
            x = torch.cat([self.class_token.expand(tiles, -1, -1), x], dim=1)
        x = self.transformer(x + self.positions)[:, -(side**2) :]
        x = x.reshape(tiles, side // merge, merge, side // merge, merge, -1).transpose(2, 3)
        x = x.reshape(tiles, (side // merge) ** 2, -1)  # [tiles, tokens, merge * merge * width]
        if self.separators is not None:
            x = torch.cat([x, self.separators.expand(tiles, -1, -1)], dim=1)
        return cast(Tensor, self.projector(x))
