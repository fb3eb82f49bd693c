"""Faster float32 products for the passes that the guard adds on a CPU."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_FEWEST_WEIGHTS = 2**16
# Up to this many rows, a product waits for its weights rather than for its arithmetic.
_FEW_ROWS = 32
_LARGE_WEIGHT, _BLOCK = 2**21, 64


class _FastProducts(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._product = onednn_linear if torch.backends.cpu.get_cpu_capability() == "AVX512" else _avx2_linear

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not kwargs:
            if function is nn.functional.linear and len(args) == 3 and suits_onednn(args[0], args[1]):
                return self._product(*args)
            if function is torch.addmm and suits_onednn(args[1], args[2]) and args[0].ndim == 1:
                return self._product(args[1], args[2].T, args[0])
        return function(*args, **kwargs or {})


def _avx2_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Here both libraries repack the weight for every product. For a few rows, these forms read it where it lies."""
    rows, (outputs, width) = inputs.reshape(-1, inputs.shape[-1]), weight.shape
    few = len(rows) <= _FEW_ROWS
    if weight.is_contiguous():
        if not few or len(rows) == 1 or weight.numel() < _LARGE_WEIGHT:
            return onednn_linear(inputs, weight, bias)
        product = onednn_linear(weight, rows, None).T.contiguous()
    elif few and not width % _BLOCK:
        product = (rows.unflatten(1, (-1, _BLOCK)).transpose(0, 1) @ weight.T.unflatten(0, (-1, _BLOCK))).sum(0)
    else:
        return nn.functional.linear(inputs, weight, bias)
    return (product if bias is None else product.add_(bias)).view(*inputs.shape[:-1], outputs)


def suits_onednn(inputs: Tensor, weight: Tensor) -> bool:
    plain = type(weight) is nn.Parameter and weight.ndim == 2 and weight.is_cpu
    return plain and weight.dtype == inputs.dtype == torch.float32 and weight.numel() >= _FEWEST_WEIGHTS


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # With gaps between its rows, as in the last positions of a batch, an operand gets a kernel 500 times as slow.
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], "")


def has_onednn(model: Any) -> bool:
    return (
        model.device.type == "cpu"
        and model.dtype == torch.float32
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and bool(torch.backends.mkldnn.enabled)
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and not torch.is_autocast_enabled("cpu")
    )


def fast_products(model: Any) -> AbstractContextManager[Any]:
    """Run this thread's linear layers so that their weights are not repacked for a few rows, as MKL would.

    The last bits may differ, so this is only for the classifier, and for rows whose text the guard changes anyway.
    """
    return _FastProducts() if has_onednn(model) else nullcontext()
