"""The stock float32 product to the last bit, in less time, on AMD CPUs.

There MKL shares a product of few rows badly among its threads. As a batch of narrow panels of the weight, one
thread to a panel, it takes the same sums in the same order.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

# With more rows than this, the stock product is as fast.
_MOST_ROWS = 256
# The first is the faster, where it divides the outputs.
_WIDTH, _OTHER_WIDTH = 96, 64

# No library promises the order of its sums, so each kind of product is first taken both ways.
_agrees: dict[tuple[Any, ...], bool] = {}


@cache
def _is_amd_with_mkl() -> bool:
    return torch.backends.mkl.is_available() and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def suit_panels(inputs: Tensor, weight: Tensor) -> bool:
    """Panels are the faster way for this `weight` [outputs, depth]."""
    outputs, depth = weight.shape
    # For one row, the panels of a transposed weight would be read in scraps.
    fewest = 1 if weight.is_contiguous() else 2
    return (
        _is_amd_with_mkl()
        and fewest <= inputs.numel() // depth <= _MOST_ROWS
        and outputs >= _WIDTH * torch.get_num_threads()
        and inputs.is_contiguous()
    )


def exact_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, stock: Callable[[Tensor], Tensor]) -> Tensor:
    """`stock(inputs)`, by panels if they give the same bits for a product of this kind."""
    kind = inputs.shape, weight.shape, weight.stride(), weight.data_ptr() % 64, bias is None, torch.get_num_threads()
    if kind not in _agrees:
        product = stock(inputs)
        _agrees[kind] = torch.equal(product, panel_linear(inputs, weight, bias))
        return product
    return panel_linear(inputs, weight, bias) if _agrees[kind] else stock(inputs)


def panel_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (outputs, depth), (across, down) = weight.shape, weight.stride()
    width = _OTHER_WIDTH if outputs % _WIDTH else _WIDTH
    rows, count = inputs.numel() // depth, outputs // width
    left = inputs.as_strided((count, rows, depth), (0, depth, 1))
    right = weight.as_strided((count, depth, width), (width * across, down, across))
    if bias is None:
        panels = torch.bmm(left, right).transpose(0, 1)
    else:
        panels = torch.baddbmm(bias[: count * width].view(count, 1, width), left, right).transpose(0, 1)
    if (covered := count * width) == outputs:
        return panels.reshape(*inputs.shape[:-1], outputs)
    product = inputs.new_empty(rows, outputs)
    product[:, :covered].view_as(panels).copy_(panels)
    product[:, covered:] = nn.functional.linear(left[0], weight[covered:], None if bias is None else bias[covered:])
    return product.view(*inputs.shape[:-1], outputs)
