"""Faster float32 products for the passes that the guard adds on a CPU."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_FEWEST_WEIGHTS = 2**16


class _ThroughOneDnn(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not kwargs:
            if function is nn.functional.linear and len(args) == 3 and suits_onednn(args[0], args[1]):
                return onednn_linear(*args)
            if function is torch.addmm and suits_onednn(args[1], args[2]) and args[0].ndim == 1:
                return onednn_linear(args[1], args[2].T, args[0])
        return function(*args, **kwargs or {})


def suits_onednn(inputs: Tensor, weight: Tensor) -> bool:
    plain = type(weight) is nn.Parameter and weight.ndim == 2 and weight.is_cpu
    return plain and weight.dtype == inputs.dtype == torch.float32 and weight.numel() >= _FEWEST_WEIGHTS


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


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
    """Run this thread's linear layers through oneDNN, which unlike MKL does not repack them for a few rows.

    The last bits may differ, so this is only for rows whose text the guard changes anyway.
    """
    return _ThroughOneDnn() if has_onednn(model) else nullcontext()
