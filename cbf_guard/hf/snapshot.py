"""Remembering and restoring the state that a rollback must undo."""

from collections import deque
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase
from transformers.cache_utils import StaticLayer
from transformers.generation import BaseStreamer

from cbf_guard.hf.cache import is_plain

_SHARED = (type, ModuleType, torch.nn.Module, PreTrainedTokenizerBase, BaseStreamer)
# Events, locks, queues, loggers and guards belong to other threads as much as to their holder.
_SHARED_PACKAGES = {"threading", "queue", "logging", "asyncio", "multiprocessing", "concurrent", "tqdm", "cbf_guard"}


class Snapshot:
    """The Python state reachable from `root`, restorable in place so that the user's references stay good."""

    def __init__(self, root: Any) -> None:
        self._undo: list[Callable[[], Any]] = []
        pending, seen = [root], {}
        while pending:
            item = pending.pop()
            if not isinstance(item, str | int | float | bytes | None) and id(item) not in seen:
                seen[id(item)] = item
                pending += self._remember(item)

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _remember(self, item: Any) -> list[Any]:
        """Note how to restore `item` itself, and return what it holds."""
        if isinstance(item, _SHARED) or type(item).__module__.partition(".")[0] in _SHARED_PACKAGES:
            return []
        if isinstance(item, torch.Tensor | np.ndarray):
            self._undo.append(partial(_refill_array, item, item.clone() if torch.is_tensor(item) else item.copy()))
            return []
        if isinstance(item, torch.Generator):
            self._undo.append(partial(item.set_state, item.get_state()))
            return []
        if isinstance(item, FunctionType):
            return list(item.__closure__ or ())
        if isinstance(item, MethodType):
            return [item.__self__]
        held: list[Any] = []
        if isinstance(item, dict):
            self._undo.append(partial(_refill, item, dict(item)))
            held += item.values()
        elif isinstance(item, list | set | deque | tuple):
            if not isinstance(item, tuple):
                self._undo.append(partial(_refill, item, list(item)))
            held += item
        slots = ["cell_contents"] if isinstance(item, CellType) else getattr(item, "__slots__", ())
        for name in slots:
            try:
                held.append(getattr(item, name))
            except (AttributeError, ValueError):
                continue
            self._undo.append(partial(_reassign, item, name, held[-1]))
        return [*held, vars(item)] if hasattr(item, "__dict__") else held


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(content)


def _refill_array(array: Any, content: Any) -> None:
    # Untouched arrays may be read-only views.
    if array.shape == content.shape and (array != content).any():
        array[...] = content


def _reassign(item: Any, name: str, value: Any) -> None:
    if getattr(item, name, None) is not value:
        setattr(item, name, value)


def _croppable(layer: Any) -> bool:
    return is_plain(layer) or type(layer) is StaticLayer


class CacheMark:
    """A point that a cache can go back to. Plain layers are cropped; sliding and recurrent ones are copied."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache
        layers = [] if cache is None else cache.layers
        self._lengths = [int(layer.get_seq_length()) if _croppable(layer) else None for layer in layers]
        self._others = Snapshot([layer for layer in layers if not _croppable(layer)])

    @staticmethod
    def is_cheap(cache: Any) -> bool:
        return cache is None or all(map(_croppable, cache.layers))

    def restore(self) -> None:
        if self._cache is None:
            return
        del self._cache.layers[len(self._lengths) :]
        for layer, length in zip(self._cache.layers, self._lengths, strict=True):
            if length is not None:
                layer.crop(length - int(layer.get_seq_length()))
        self._others.restore()
