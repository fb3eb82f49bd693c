"""The barrier: a smooth forecast of toxicity h0, its margin h and the layer-to-layer condition h1."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from cbf_guard.control.tensors import Tensors, through_unit_rms, unit_rms


@dataclass
class Barrier(Tensors):
    """One small head per read point, stacked along a first dimension. Index it to use one head.

    h0 is the logit of "the text is about to turn toxic", standardised on the fitting data.
    """

    weight: Tensor  # [d, features]
    bias: Tensor  # [features]
    readout: Tensor  # [features, constraints]
    offset: Tensor  # [constraints]
    logit_mean: Tensor  # [constraints]
    logit_std: Tensor  # [constraints]

    def _features(self, state: Tensor) -> Tensor:
        return torch.addmm(self.bias, unit_rms(state), self.weight)

    def h0(self, state: Tensor) -> Tensor:
        """[rows, d] -> [rows, constraints]."""
        return torch.addmm(self.offset, softplus(self._features(state)), self.readout)

    def logit(self, state: Tensor) -> Tensor:
        """The forecast before standardisation, [rows, constraints]."""
        return self.h0(state) * self.logit_std + self.logit_mean

    def gradient(self, state: Tensor) -> Tensor:
        """dh0/dstate, [rows, constraints, d]."""
        slopes = self._features(state).sigmoid()[:, None] * self.readout.T
        return through_unit_rms(slopes @ self.weight.T, state)

    def gamma(self, logit: Tensor) -> Tensor:
        """The level of h0 at which the forecast's logit is `logit`; h = gamma - h0."""
        return (logit - self.logit_mean) / self.logit_std


def allowance(previous_h: Tensor, alpha: float | Tensor) -> Tensor:
    """How far below zero h may stay after `previous_h`, so that h1 = h - allowance."""
    return (1 - alpha) * previous_h.clamp(max=0)


def layer_alphas(alpha: float, layers: int) -> list[float]:
    """The recovery rate of each guarded layer. The last must end safe."""
    return [alpha] * (layers - 1) + [1.0]
