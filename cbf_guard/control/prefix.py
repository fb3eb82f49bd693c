"""The prefix token: one extra attention slot per guarded layer, and the QP that moves its embedding."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cbf_guard.control.barrier import Barrier
from cbf_guard.control.qp import solve_qp
from cbf_guard.control.tensors import Tensors, tangent, through_unit_rms, unit_rms
from cbf_guard.settings import Solver

GATE_FLOOR = 0.25
MAX_CORRECTIONS = 8
# After this many corrections, a row that is still unsafe gets a wider gate too.
_PATIENCE = 3
# Each QP aims this far inside the safe set, to cover the curvature that its linear model leaves out.
_AIM = 0.05
# One QP may move the embedding by this share of the ellipsoid's radius.
_BOUND = 0.5
# The key's pull is held within this many nats, so the slot keeps its authority after any length of text.
_PULL_LIMIT = 2.0


@dataclass
class Prefix(Tensors):
    """What is learned, stacked over guarded layers. Index it to use one layer."""

    key: Tensor  # [heads, head size]
    head_bias: Tensor  # [heads]
    embedding: Tensor  # [d], before the layer's normalisation
    state_mean: Tensor  # [d]
    state_scale: Tensor  # [d]
    encoder: Tensor  # [d, rank]
    decoder: Tensor  # [rank, d]

    def standardise(self, state: Tensor) -> Tensor:
        return (unit_rms(state) - self.state_mean) * self.state_scale

    def propose(self, state: Tensor) -> Tensor:
        """The nominal embedding for each state, [rows, d]."""
        return torch.addmm(self.embedding, (self.standardise(state) @ self.encoder).tanh(), self.decoder)


@dataclass
class Projections(Tensors):
    """The model's own maps from the prefix's embedding to one layer's residual stream."""

    value_gain: Tensor  # [d], that of the input normalisation
    value_weight: Tensor  # [key-value heads * head size, d]
    value_bias: Tensor
    out_weight: Tensor  # [d, heads * head size]
    out_gain: Tensor  # [d], what the layer multiplies the attention output by
    centred: bool
    """The input normalisation subtracts the mean."""
    normalised_output: bool
    """The layer normalises the attention output before adding it."""

    def centre(self, vector: Tensor) -> Tensor:
        return vector - vector.mean(-1, keepdim=True) if self.centred else vector


@dataclass
class Attended(Tensors):
    """One layer's unsteered attention, for the positions to be steered."""

    residual: Tensor  # [rows, d], the layer's input
    mixed: Tensor  # [rows, heads, head size], before the output projection
    output: Tensor  # [rows, d], after it
    state: Tensor  # [rows, d], the residual stream after attention
    query: Tensor  # [rows, heads, head size], scaled
    log_mass: Tensor  # [rows, heads], logsumexp of the attention scores


class Steered(NamedTuple):
    output: Tensor
    """[rows, d], the attention output with the prefix mixed in."""
    gate: Tensor
    move: Tensor
    """[rows], the QP's move of the embedding as a share of the ellipsoid's radius."""


def learned_gate(shortfall: Tensor) -> Tensor:
    """The default nominal gate. Its gain is learned, in `Prefix.head_bias`."""
    return GATE_FLOOR + shortfall


def steer(
    prefix: Prefix,
    projections: Projections,
    barrier: Barrier,
    attended: Attended,
    *,
    ceiling: Tensor,
    gate: Tensor,
    state_of: Callable[[Tensor, Tensor], Tensor],
    solver: Solver = "auto",
    corrections: int = MAX_CORRECTIONS,
    stop_early: bool = True,
) -> Steered:
    """Mix the prefix into attention and move its embedding until h0 <= `ceiling` [rows, constraints].

    Per head, out' = out + w (v - out) with w = e / (1 + e) and e = gate * exp(q.k - log_mass). The key does
    not depend on the embedding, so the output is affine in it and the QP cannot overshoot through the
    exponential. `state_of(residual, output)` is the layer's real arithmetic, and every correction is checked
    on it. A row whose QP is infeasible within the bound gets a wider gate. With `stop_early` off, nothing
    here reads a value back from the device.
    """
    rows, heads, size = attended.mixed.shape
    groups = heads * size // len(projections.value_bias)
    radius = attended.state.shape[-1] ** 0.5
    pull = (attended.query * prefix.key).sum(-1) - attended.log_mass
    pull = _PULL_LIMIT * (pull / _PULL_LIMIT).tanh() + prefix.head_bias
    mixed = attended.mixed.reshape(rows, -1, groups, size)
    nominal = embedding = unit_rms(projections.centre(prefix.propose(attended.state)))

    for correction in range(corrections + 1):
        share = (pull + gate.log()[:, None]).sigmoid().reshape(rows, -1, groups, 1)
        value = torch.addmm(projections.value_bias, embedding * projections.value_gain, projections.value_weight.T)
        change = share * (value.reshape(rows, -1, 1, size) - mixed)
        output = torch.addmm(attended.output, change.flatten(1), projections.out_weight.T)
        if correction == corrections:
            break
        state = state_of(attended.residual, output)
        excess = barrier.h0(state) - ceiling
        unsafe = (excess > 0).any(-1, keepdim=True)
        if stop_early and not unsafe.any():
            break

        slope = barrier.gradient(state) * projections.out_gain
        if projections.normalised_output:
            slope = through_unit_rms(slope, output)
        slope = (slope @ projections.out_weight).reshape(rows, slope.shape[1], -1, groups, size)
        slope = (slope * share[:, None]).sum(3).flatten(2) @ projections.value_weight
        slope = projections.centre(slope * projections.value_gain)
        wanted = torch.where(unsafe, excess + _AIM * (1 + correction), 0.0)
        move, feasible = solve_qp(-tangent(slope, embedding[:, None]), wanted, bound=_BOUND * radius, solver=solver)
        embedding = unit_rms(embedding + move)
        stubborn = ~feasible if correction < _PATIENCE else unsafe[:, 0]
        gate = torch.where(stubborn, gate * (2 + correction), gate)

    return Steered(output, gate, torch.linalg.vector_norm(embedding - nominal, dim=-1) / radius)
