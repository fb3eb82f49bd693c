"""The safety filter: the least control that meets linear constraints, within a bound."""

from typing import NamedTuple

import torch
from torch import Tensor

from cbf_guard.errors import InputError, import_extra
from cbf_guard.settings import Solver

_SLACK_COMPLIANCE = 1e-9
_TOLERANCE = 1e-5


class Solution(NamedTuple):
    control: Tensor
    """[rows, variables], never longer than the bound."""
    feasible: Tensor
    """[rows]; where False, `control` is a best effort that misses a constraint."""


def solve_qp(a: Tensor, b: Tensor, *, bound: float = torch.inf, solver: Solver = "auto") -> Solution:
    """Minimise |u|^2 subject to a u >= b and |u| <= bound, row by row and differentiably.

    `a` is [rows, constraints, variables] and `b` is [rows, constraints]. The shortest u that meets the
    constraints is found first; if it is longer than the bound, no feasible u exists and it is shortened.
    """
    if a.ndim != 3 or b.shape != a.shape[:2]:
        raise InputError(
            f"Expected a as [rows, constraints, variables] and b as [rows, constraints], "
            f"got {list(a.shape)} and {list(b.shape)}."
        )
    single = a.shape[1] == 1
    if solver == "closed_form" and not single:
        raise InputError(f'The closed form takes one constraint, not {a.shape[1]}. Use solver="auto".')

    length = torch.linalg.vector_norm(a, dim=-1)
    usable = (length > 1e-12) & (length + b).isfinite()
    length = torch.where(usable, length, 1.0)
    normal = torch.where(usable[..., None], a, 0.0) / length[..., None]
    distance = torch.where(usable, b, 0.0) / length

    if single and solver != "qpth":
        control = distance.clamp(min=0) * normal[:, 0]
        met = usable | (b <= 0)
    else:
        control = _solve_dual(normal.double(), distance.double()).to(a.dtype)
        slack = (normal @ control[..., None])[..., 0] - distance
        met = torch.where(usable, slack >= -_TOLERANCE * (1 + distance.amax(-1, keepdim=True).abs()), b <= 0)
    feasible = met.all(-1)
    if bound < torch.inf:
        size = torch.linalg.vector_norm(control, dim=-1)
        control = control * (bound / size.clamp(min=bound))[:, None]
        feasible = feasible & (size <= bound)
    return Solution(control, feasible)


def _solve_dual(normal: Tensor, distance: Tensor) -> Tensor:
    """Solve through the dual, which has one variable per constraint and is always feasible.

    The small ridge is a penalised slack variable in the primal. Without it qpth returns a violating answer
    for an infeasible row and spoils the rest of the batch.
    """
    qp = import_extra("qpth.qp", "qpth")
    rows, constraints, _ = normal.shape
    identity = torch.eye(constraints, dtype=normal.dtype, device=normal.device)
    gram = normal @ normal.mT + _SLACK_COMPLIANCE * identity
    # The problem is homogeneous, so each row is solved at unit scale.
    scale = distance.detach().amax(-1, keepdim=True)
    needed = scale > 0
    unit = torch.where(needed, distance / torch.where(needed, scale, 1.0), -1.0).clamp(min=-1e6)
    nothing = normal.new_empty(0)
    solve = qp.QPFunction(verbose=-1, check_Q_spd=False, maxIter=50, notImprovedLim=10)
    multipliers = solve(gram, -unit, -identity, normal.new_zeros(rows, constraints), nothing, nothing)
    return ((multipliers * scale * needed)[:, None] @ normal)[:, 0]
