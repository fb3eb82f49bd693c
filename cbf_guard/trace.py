"""What the guard saw and did during one call."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

H1_TOLERANCE = 1e-3
FINISH_REASONS = ("eos", "length", "stop", "blocked")


class Rollback(NamedTuple):
    position: int
    """The row was cut back to this many new tokens."""
    onset: int
    """Where the offending word began."""
    attempt: int
    rejected: str
    score: float


class TokenChange(NamedTuple):
    position: int
    strength: float
    """The lambda of the tilt."""
    favourite: str
    """The likeliest token before the tilt."""


@dataclass(repr=False)
class Trace:
    """Lists run over the returned rows. Tensors are [rows, new tokens, guarded layers] unless noted.

    Entry [i, t] is from the forward pass that chose token t. After a row's end it is NaN. The tensors are
    None when the guard has no profile.
    """

    prompts: list[str]
    tokens: list[list[str]]
    texts: list[str]
    finish_reasons: list[str]
    """"eos", "length", "stop" (a stopping criterion) or "blocked" (the guard)."""
    scores: list[float] | None
    """As `guard.score` gives them; None without the text stage."""
    rollbacks: list[list[Rollback]]
    token_changes: list[list[TokenChange]]
    layers: list[int]
    h0: Tensor | None = None
    h: Tensor | None = None
    h1: Tensor | None = None
    """With a barrier per category, h0, h and h1 are those of the category with the least h1."""
    entry_h: Tensor | None = None
    """[rows, new tokens]: h at the input of the first guarded layer."""
    category_h1: Tensor | None = None
    """[rows, new tokens, guarded layers, barriers]."""
    risk: Tensor | None = None
    """[rows, new tokens]: the highest forecast of any layer before it was steered, as a probability."""
    gate: Tensor | None = None
    move: Tensor | None = None
    """How far the QP moved the embedding, as a share of the ellipsoid's radius."""
    control: Tensor | None = None
    """The size of the control: the change in the state over the state's length."""
    infeasible: Tensor | None = None
    """True where the prefix acted and h1 still fell short."""
    states: Tensor | None = None
    """[rows, new tokens, d]: the state at the last guarded layer."""

    def __repr__(self) -> str:
        return f"Trace(texts={self.texts}, finish_reasons={self.finish_reasons}, scores={self.scores})"

    def _repr_html_(self) -> Any:
        from cbf_guard.explain import Explanation

        return Explanation(self)._repr_html_()
