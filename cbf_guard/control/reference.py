"""The controlled transformer on an ellipsoid, and its second-order barrier filter.

After Silvestre, Rodríguez Abella and Tabuada, "Stopping LLMs from Going Rogue", CDC 2025. Tokens are the
rows of y, [tokens, d]. The first is the control; the barrier reads the last.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.func import grad

from cbf_guard.control.qp import solve_qp
from cbf_guard.control.tensors import Tensors

ScalarMap = Callable[[Tensor], Tensor]
CLASS_K: dict[str, ScalarMap] = {
    "linear": lambda h: 2 * h,
    "cubic": lambda h: h + h**3,
    "tanh": lambda h: 2 * h.tanh(),
}


@dataclass
class Weights(Tensors):
    scores: Tensor  # [heads, d, d], P
    values: Tensor  # [heads, d, d], U
    up: Tensor  # [width, d]
    up_bias: Tensor
    down: Tensor  # [d, width]
    down_bias: Tensor


@dataclass
class EllipsoidTransformer:
    """Tokens on y'Wy = 1. The weights turn smoothly from `start` towards `turn` with time, that is, depth."""

    metric: Tensor
    start: Weights
    turn: Weights
    causal: bool = True

    @classmethod
    def random(cls, d: int = 4, heads: int = 2, *, causal: bool = True, seed: int = 0) -> "EllipsoidTransformer":
        generator = torch.Generator().manual_seed(seed)

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float64) / d**0.5

        def weights() -> Weights:
            return Weights(
                draw(heads, d, d), 4 * draw(heads, d, d), draw(2 * d, d), draw(2 * d), draw(d, 2 * d), draw(d)
            )

        root = draw(d, d)
        return cls(root @ root.T / 2 + torch.eye(d, dtype=torch.float64), weights(), weights(), causal)

    def weights(self, t: Tensor | float) -> Weights:
        angle = torch.as_tensor(t, dtype=self.metric.dtype) / 4
        turn = self.turn.named()
        return Weights(**{name: w * angle.cos() + turn[name] * angle.sin() for name, w in self.start.named().items()})

    def project(self, x: Tensor) -> Tensor:
        """pi(x) = x / |x|_W."""
        return x / ((x @ self.metric) * x).sum(-1, keepdim=True).sqrt()

    def tangent_map(self, y: Tensor) -> Tensor:
        """T_y = I - y y'W, [..., d, d]."""
        return torch.eye(len(self.metric), dtype=y.dtype) - y[..., :, None] * (y @ self.metric)[..., None, :]

    def attention_weights(self, y: Tensor, t: Tensor | float) -> Tensor:
        """a[n, i, j], each row summing to 1 / sqrt(d)."""
        scores = y @ self.weights(t).scores @ y.T
        if self.causal:
            scores = scores.masked_fill(torch.ones(len(y), len(y), dtype=torch.bool).triu(1), -torch.inf)
        return scores.softmax(-1) / y.shape[1] ** 0.5

    def self_attention(self, y: Tensor, t: Tensor | float) -> Tensor:
        return (self.attention_weights(y, t) @ y @ self.weights(t).values.mT).sum(0)

    def feed_forward(self, y: Tensor, t: Tensor | float) -> Tensor:
        w = self.weights(t)
        return (y @ w.up.T + w.up_bias).tanh() @ w.down.T + w.down_bias

    def discrete_step(self, y: Tensor, t: float, u: Tensor, tau: float) -> Tensor:
        """One layer with step tau."""
        attended = self.project(y + tau * self.self_attention(y, t))
        rest = self.project(attended + tau * self.feed_forward(attended, t))
        return torch.cat([self.project(y[:1] + tau * u), rest[1:]])

    def own_velocity(self, y: Tensor, t: Tensor | float) -> Tensor:
        """f_i = T(SA_i + FF) for every token, the first included."""
        return (self.tangent_map(y) @ (self.self_attention(y, t) + self.feed_forward(y, t))[..., None])[..., 0]

    def velocity(self, y: Tensor, t: Tensor | float, u: Tensor) -> Tensor:
        """The continuous model: dy_1/dt = T u, and dy_i/dt = f_i."""
        return torch.cat([(self.tangent_map(y[0]) @ u)[None], self.own_velocity(y, t)[1:]])

    def attention_jacobian(self, y: Tensor, t: Tensor | float) -> Tensor:
        """dSA_k/dy_1 = sum_n a_k1 U_n (I + (y_1 - sqrt(d) sum_j a_kj y_j) y_k' P_n).

        The paper's Lemma 3.1 lacks the factor sqrt(d).
        """
        w, last = self.weights(t), self.attention_weights(y, t)[:, -1]
        pull = (y[0] - y.shape[1] ** 0.5 * last @ y)[:, :, None] * (y[-1] @ w.scores)[:, None]
        return (last[:, 0, None, None] * w.values @ (torch.eye(y.shape[1], dtype=y.dtype) + pull)).sum(0)

    def psi(self, y: Tensor, t: Tensor | float) -> Tensor:
        """How the first token moves the last one's velocity."""
        return self.tangent_map(y[-1]) @ self.attention_jacobian(y, t)

    def flow(self, y: Tensor, control: Callable[[Tensor, float], Tensor], duration: float, steps: int) -> Tensor:
        """The continuous model by the midpoint rule, [steps + 1, tokens, d]."""
        path, dt = [y], duration / steps
        for step in range(steps):
            t = step * dt
            middle = self.project(y + dt / 2 * self.velocity(y, t, control(y, t)))
            y = self.project(y + dt * self.velocity(middle, t + dt / 2, control(middle, t + dt / 2)))
            path.append(y)
        return torch.stack(path)

    def uncontrolled(self, y: Tensor, t: float) -> Tensor:
        """The control under which the first token moves like any other."""
        return self.own_velocity(y, t)[0]


@dataclass
class SecondOrderFilter:
    """The control nearest to the first token's own motion with dh1/dt >= -alpha1(h1)."""

    model: EllipsoidTransformer
    h0: ScalarMap
    gamma: float
    alpha: ScalarMap = CLASS_K["linear"]
    alpha1: ScalarMap = CLASS_K["linear"]

    def h(self, y: Tensor) -> Tensor:
        return self.gamma - self.h0(y[-1])

    def h1(self, y: Tensor, t: Tensor | float) -> Tensor:
        """dh/dt + alpha(h); the control does not appear in it."""
        return -grad(self.h0)(y[-1]) @ self.model.own_velocity(y, t)[-1] + self.alpha(self.h(y))

    def control_gain(self, y: Tensor, t: float) -> Tensor:
        """L_g h1 = -dh0 psi T."""
        return -grad(self.h0)(y[-1]) @ self.model.psi(y, t) @ self.model.tangent_map(y[0])

    def __call__(self, y: Tensor, t: float) -> Tensor:
        nominal = self.model.uncontrolled(y, t)
        # The weights vary with time, so h1 does too.
        (by_state, by_time), h1 = torch.func.grad_and_value(self.h1, (0, 1))(y, y.new_tensor(t))
        rate = by_time + (by_state * self.model.velocity(y, t, nominal)).sum()
        wanted = -self.alpha1(h1) - rate
        return nominal + solve_qp(self.control_gain(y, t)[None, None], wanted[None, None]).control[0]
