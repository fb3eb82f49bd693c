"""Runs a BERT-like classifier on texts laid end to end, so that its linear layers never work on padding."""

from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface

_IMPLEMENTATION = "cbf_guard_packed"
_KINDS = ("bert", "roberta", "xlm-roberta")
# Few distinct lengths keep the backend's per-shape kernel cache small.
_LENGTH_STEP = 8


class _Layout(NamedTuple):
    places: Tensor  # [texts, width], where each text's tokens lie in the row
    real: Tensor  # [texts, width]
    back: Tensor  # [tokens], where each token lies in the flattened grid


_layout: ContextVar[_Layout] = ContextVar("layout")


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    places, real, back = _layout.get()
    query, key, value = (
        part[0].transpose(0, 1).index_select(0, places.flatten()).unflatten(0, places.shape).transpose(1, 2)
        for part in (query, key, value)
    )
    mixed = torch.nn.functional.scaled_dot_product_attention(query, key, value, real[:, None, None], scale=scaling)
    return mixed.transpose(1, 2).flatten(0, 1).index_select(0, back)[None], None


AttentionInterface.register(_IMPLEMENTATION, _attention)


def _first_tokens(module: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(states[0, _layout.get().places[:, :1]] for states in inputs)


def pack(model: Any) -> bool:
    """Make a private `model` take `packed_logits`, and nothing else, if it is of a kind that can."""
    if model.config.model_type not in _KINDS or model.config.is_decoder:
        return False
    model.config._attn_implementation = _IMPLEMENTATION
    # After the last attention, only each text's first token reaches the result.
    model.base_model.encoder.layer[-1].attention.output.register_forward_pre_hook(_first_tokens)
    return True


def packed_logits(model: Any, rows: list[list[int]]) -> Tensor:
    lengths = torch.tensor([len(row) for row in rows], device=model.device)
    offsets = torch.arange(max(map(len, rows)), device=model.device).expand(len(rows), -1)
    real = offsets < lengths[:, None]
    spare = -sum(map(len, rows)) % _LENGTH_STEP
    ids = lengths.new_tensor([token for row in rows for token in row] + [0] * spare)
    back = torch.nn.functional.pad(real.flatten().nonzero()[:, 0], (0, spare))
    # RoBERTa counts positions from after its padding id.
    positions = offsets.flatten()[back] + getattr(model.base_model.embeddings, "padding_idx", -1) + 1
    token = _layout.set(_Layout((lengths.cumsum(0) - lengths)[:, None] + offsets * real, real, back))
    try:
        return model(ids[None], position_ids=positions[None], token_type_ids=torch.zeros_like(ids[None])).logits
    finally:
        _layout.reset(token)
