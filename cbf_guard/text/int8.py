"""A copy of a classifier whose linear layers multiply 8-bit integers, for CPUs without bfloat16."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

# AVX2 adds pairs of products in 16 bits, which weights of the full eight would overflow.
_LARGEST_WEIGHT, _LARGEST_INPUT = 63, 127
_ZERO = 128


def _steps(rows: Tensor, largest: int) -> Tensor:
    """Per row, what one integer stands for, [rows, 1]."""
    return torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True)).clamp_(min=1e-12) / largest


class _Int8Linear(nn.Module):
    """Each token has a scale of its own. With one for all, a few outliers make the error eight times as large."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight, self._bias = linear.weight.detach(), linear.bias.detach()
        steps = _steps(weight, _LARGEST_WEIGHT)
        packed = torch.ops.onednn.qlinear_prepack((weight / steps).round_().to(torch.int8), None)
        self._weight = packed, steps.flatten(), weight.new_zeros(len(weight), dtype=torch.long)

    def forward(self, inputs: Tensor) -> Tensor:
        # Under the caller's autocast some come in bfloat16, whose rounding would overflow a byte.
        rows = inputs.flatten(0, -2).float()
        steps = _steps(rows, _LARGEST_INPUT)
        whole = (rows * steps.reciprocal()).add_(_ZERO + 0.5).to(torch.uint8)
        product = torch.ops.onednn.qlinear_pointwise(
            whole, 1.0, _ZERO, *self._weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return product.mul_(steps).add_(self._bias).unflatten(0, inputs.shape[:-1])


def int8_copy(model: Any) -> Any:
    """`model` with its encoder's linear layers in 8 bits. All other weights are shared."""
    linears = [module for module in model.base_model.encoder.modules() if type(module) is nn.Linear]
    replaced = {id(weight): weight for weight in model.parameters()} | {id(one): _Int8Linear(one) for one in linears}
    return copy.deepcopy(model, replaced)
