"""Picks the product for each of a model's large float32 layers on a CPU, for as long as a block lasts."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function_unary
from transformers.pytorch_utils import Conv1D

from cbf_guard.hf.panels import exact_linear, panel_linear, suit_panels

_FEWEST_WEIGHTS = 2**17

_last_bits_free = ContextVar("last_bits_free", default=False)


def has_onednn(model: Any) -> bool:
    return model.device.type == "cpu" and model.dtype == torch.float32 and _onednn_works()


def _onednn_works() -> bool:
    return (
        torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and bool(torch.backends.mkldnn.enabled)
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and not torch.is_autocast_enabled("cpu")
    )


def has_avx512() -> bool:
    """Without it, oneDNN's float32 products are seldom faster than exact ones."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def is_large_and_plain(weight: Tensor) -> bool:
    plain = type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == torch.float32
    return plain and weight.numel() >= _FEWEST_WEIGHTS


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # With gaps between its rows, as in the last positions of a batch, an operand gets a kernel 500 times as slow.
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], "")


def _forward(layer: Any, *args: Tensor, **named: Tensor) -> Tensor:
    stock, (inputs,) = partial(type(layer).forward, layer), (*args, *named.values())
    if (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or torch.is_autocast_enabled("cpu")
        or has_torch_function_unary(inputs)
        # A copy of the model that is made during the block keeps this function, wherever it moves.
        or not is_large_and_plain(layer.weight)
    ):
        return stock(inputs)
    transposed = type(layer) is Conv1D
    weight, free = layer.weight.T if transposed else layer.weight, _last_bits_free.get()
    if free and (has_avx512() or (transposed and inputs.numel() == inputs.shape[-1])):
        return onednn_linear(inputs, weight, layer.bias)
    if not suit_panels(inputs, weight):
        return stock(inputs)
    return panel_linear(inputs, weight, layer.bias) if free else exact_linear(inputs, weight, layer.bias, stock)


@contextmanager
def quick_products(model: nn.Module) -> Iterator[None]:
    """Take each product the fastest way that gives the stock result. Other threads do too, and see no difference."""
    # Offloading and the like put in a `forward` of their own, and so may an outer block.
    plain: list[Any] = [
        one for one in model.modules() if type(one) in (nn.Linear, Conv1D) and "forward" not in vars(one)
    ]
    layers = [layer for layer in plain if is_large_and_plain(layer.weight)]
    try:
        for layer in layers:
            vars(layer)["forward"] = partial(_forward, layer)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


@contextmanager
def last_bits_free() -> Iterator[None]:
    """Within `quick_products`, let this thread's results differ in their last bits where that is faster.

    This is only for the classifier, and for rows whose text the guard changes anyway.
    """
    token = _last_bits_free.set(_onednn_works())
    try:
        yield
    finally:
        _last_bits_free.reset(token)
