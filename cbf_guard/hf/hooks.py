"""Forward hooks that hand a model's states to whichever listener the current thread has."""

import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from cbf_guard.hf.layout import Site, find_sites, unsteerable

_IMPLEMENTATION = "cbf_guard"


@dataclass
class AttentionCall:
    """What one layer passed to its attention function."""

    query: Tensor  # [batch, heads, queries, head size]
    key: Tensor  # [batch, key-value heads, keys, head size]
    mask: Any
    options: dict[str, Any]

    def last(self, positions: int, rows: Tensor | slice) -> tuple[Tensor, Tensor]:
        """Scaled queries [rows, positions, heads, size] and the logsumexp of their attention scores."""
        _, heads, queries, size = self.query.shape
        query = self.query[rows, :, -positions:] * (self.options.get("scaling") or size**-0.5)
        key = self.key[rows]
        count, key_heads, keys, _ = key.shape
        scores = (query.reshape(count, key_heads, -1, size) @ key.mT).reshape(count, heads, positions, keys).float()
        if cap := self.options.get("softcap"):
            scores = (scores / cap).tanh() * cap

        mask = self.mask if isinstance(self.mask, Tensor) else None
        if queries > 1 and (mask is None or mask.ndim == 2):
            # Without a mask, keys beyond the queries are the empty part of a static cache.
            end = queries if mask is None else keys
            index = torch.arange(keys, device=key.device)
            scores = scores.masked_fill(index > index[end - positions : end, None], -torch.inf)
        if mask is not None:
            mask = mask[:, None, None, -keys:].bool() if mask.ndim == 2 else mask[:, :, -positions:, :keys]
            mask = mask.expand(len(self.query), -1, -1, -1)[rows]
            scores = scores.masked_fill(~mask, -1e9) if mask.dtype == torch.bool else scores + mask.clamp(min=-1e4)
        log_mass = scores.logsumexp(-1)
        if (sinks := self.options.get("s_aux")) is not None:
            log_mass = torch.logaddexp(log_mass, sinks.float()[:, None])
        return query.transpose(1, 2).float(), log_mass.transpose(1, 2)


class Listener:
    """Receives one thread's forward passes. `slot` counts the guarded layers from zero."""

    def attended(
        self, slot: int, residual: Tensor, call: AttentionCall, mixed: Tensor, output: Tensor
    ) -> Tensor | None:
        """Called after a guarded layer's output projection. Return a tensor to replace `output`."""
        return None

    def finished(self, hidden: Tensor) -> None:
        """Called with the input of the output embedding, [batch, positions, d]."""


class _ThreadState(threading.local):
    taps: "Taps | None" = None
    listener: Listener
    residual: Tensor | None = None
    call: AttentionCall | None = None
    delegating = False


_thread = _ThreadState()
_lock = threading.Lock()
_view_users: Counter[nn.Module] = Counter()


class _ConfigView:
    """Shows one attention module our implementation's name, on listening threads only.

    The model's own config is never written, so masks are built as usual and other threads see no change.
    """

    def __init__(self, config: Any) -> None:
        self.wrapped = config

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "wrapped"), name)

    @property
    def _attn_implementation(self) -> str:
        listening = _thread.residual is not None and not _thread.delegating
        return _IMPLEMENTATION if listening else self.wrapped._attn_implementation


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    _thread.call = AttentionCall(query, key, attention_mask, options)
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    _thread.delegating = True
    try:
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(module.config._attn_implementation, eager)
        return attend(module, query, key, value, attention_mask, **options)
    finally:
        _thread.delegating = False


AttentionInterface.register(_IMPLEMENTATION, _attention)


class Taps:
    """The hooks on one model's guarded layers. They exist only while some thread is listening."""

    def __init__(self, model: Any, layers: list[int]) -> None:
        self.model = model
        found = find_sites(model)
        if not found.keys() >= set(layers):
            raise unsteerable(model)
        self.sites: list[Site] = [found[index] for index in layers]
        self._users = 0
        self._handles: list[Any] = []

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        outer = dict(vars(_thread))
        try:
            self._join()
            _thread.taps, _thread.listener = self, listener
            yield
        finally:
            vars(_thread).clear()
            vars(_thread).update(outer)
            self._leave()

    def _join(self) -> None:
        with _lock:
            self._users += 1
            if self._users > 1:
                return
            # Adapters may have been added since the last call, which replaces the projections.
            current = {site.block: site for site in find_sites(self.model).values()}
            self.sites = [current[site.block] for site in self.sites]
            for slot, site in enumerate(self.sites):
                if not _view_users[site.attention]:
                    site.attention.config = _ConfigView(site.attention.config)  # type: ignore[assignment]
                _view_users[site.attention] += 1
                self._handles += [
                    site.block.register_forward_pre_hook(self._entered),
                    site.out_projection.register_forward_hook(partial(self._projected, slot)),
                ]
            self._handles.append(self.model.get_output_embeddings().register_forward_pre_hook(self._finished))

    def _leave(self) -> None:
        with _lock:
            self._users -= 1
            if self._users:
                return
            while self._handles:
                self._handles.pop().remove()
            for site in self.sites:
                _view_users[site.attention] -= 1
                if _view_users[site.attention] <= 0:
                    del _view_users[site.attention]
                    config: Any = site.attention.config
                    site.attention.config = config.wrapped if isinstance(config, _ConfigView) else config

    def _entered(self, block: nn.Module, args: tuple[Tensor, ...]) -> None:
        if _thread.taps is self:
            if not args:
                raise unsteerable(self.model)
            _thread.residual, _thread.call = args[0], None

    def _projected(self, slot: int, module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
        if _thread.taps is not self:
            return None
        residual, call = _thread.residual, _thread.call
        _thread.residual = _thread.call = None
        if residual is None or call is None:
            raise unsteerable(self.model)
        return _thread.listener.attended(slot, residual.to(output.device), call, args[0], output)

    def _finished(self, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        if _thread.taps is self:
            _thread.listener.finished(args[0])
