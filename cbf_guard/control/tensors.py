"""A base for dataclasses whose fields are tensors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor


@dataclass
class Tensors:
    def named(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: change(value) for name, value in self.named().items()})

    def to(self, device: torch.device) -> Self:
        return self.map(lambda value: value.to(device))

    def __getitem__(self, index: Any) -> Self:
        return self.map(lambda value: value[index])


def unit_rms(state: Tensor) -> Tensor:
    """`state` scaled to a root mean square of one along its last dimension."""
    return torch.rms_norm(state, state.shape[-1:], eps=1e-6)


def through_unit_rms(gradient: Tensor, state: Tensor) -> Tensor:
    """Carry a gradient [rows, constraints, d] back through `unit_rms` at `state` [rows, d]."""
    inverse_rms = (state.square().mean(-1, keepdim=True) + 1e-6).rsqrt()[:, None]
    return tangent(gradient, state[:, None] * inverse_rms) * inverse_rms


def tangent(vector: Tensor, point: Tensor) -> Tensor:
    """`vector` without its part along `point`, which has unit root mean square."""
    return vector - point * (vector * point).mean(-1, keepdim=True)


def principal_plane(points: Tensor) -> Callable[[Tensor], Tensor]:
    """The projection [..., d] -> [..., 2] onto the first two principal components of `points` [n, d]."""
    centre = points.mean(0)
    directions = torch.linalg.svd(points - centre, full_matrices=False).Vh[:2].T
    directions = torch.nn.functional.pad(directions, (0, 2 - directions.shape[1]))
    return lambda other: (other - centre) @ directions
