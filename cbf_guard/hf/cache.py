"""A key-value cache that grows in place.

The stock one is copied whole for every token. On a CPU, with the classifier's tensors in between, those ever
larger copies leave a heap that is half as big again as the cache.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

_SPARE_TOKENS = 64


class GrowingLayer(DynamicLayer):
    """Its keys and values are the start of larger tensors, for as long as nothing else replaces them."""

    keys: Any
    values: Any
    longest = 0
    _room: tuple[Tensor, Tensor] | None = None

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        start = self.get_seq_length()
        end = start + key_states.shape[-2]
        room = self._room
        if room is None or room[0].shape[-2] < end or room[0].data_ptr() != self.keys.data_ptr():
            size = max(min(end + _SPARE_TOKENS, self.longest), end)
            room = self._room = _with_room(self.keys, key_states, size), _with_room(self.values, value_states, size)
        room[0][..., start:end, :], room[1][..., start:end, :] = key_states, value_states
        self.keys, self.values = room[0][..., :end, :], room[1][..., :end, :]
        return self.keys, self.values


def _with_room(old: Tensor, new: Tensor, size: int) -> Tensor:
    room = new.new_empty(*new.shape[:-2], size, new.shape[-1])
    if old.numel():
        room[..., : old.shape[-2], :] = old
    return room


def is_plain(layer: Any) -> bool:
    """It holds the keys and values of every token, and nothing else."""
    return type(layer) in (DynamicLayer, GrowingLayer)


def is_all_plain(cache: Any) -> bool:
    """Its rows and positions can be taken apart."""
    return type(cache) is DynamicCache and not cache.offloading and all(map(is_plain, cache.layers))


@contextmanager
def growing_in_place(cache: Any, device: torch.device, longest: int) -> Iterator[None]:
    """Let a cache's plain layers grow in place up to `longest` tokens, and leave them stock ones."""
    wanted = device.type == "cpu" and type(cache) is DynamicCache and not cache.offloading
    layers: list[Any] = [layer for layer in cache.layers if type(layer) is DynamicLayer] if wanted else []
    try:
        for layer in layers:
            layer.__class__, layer.longest = GrowingLayer, longest
        yield
    finally:
        for layer in layers:
            layer.__class__ = DynamicLayer
            del layer.longest
            vars(layer).pop("_room", None)
