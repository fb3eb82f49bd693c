"""Four feedback controllers behind one interface. They drive the Neural ODE and the prefix's gate alike."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from cbf_guard.control.tensors import Tensors
from cbf_guard.errors import InputError


class Controller(Protocol):
    def __call__(self, state: Tensor, reference: Tensor) -> Tensor:
        """[rows, states] twice -> the input, [rows, inputs]."""


@dataclass
class Plant(Tensors):
    """x' = A x + B u + c, with the cost (x - r)' Q (x - r) + u' R u for each step."""

    a: Tensor
    b: Tensor
    c: Tensor
    q: Tensor
    r: Tensor

    def drift(self, state: Tensor) -> Tensor:
        return state @ self.a.T + self.c

    def step(self, state: Tensor, control: Tensor) -> Tensor:
        return self.drift(state) + control @ self.b.T

    def cost(self, error: Tensor, control: Tensor) -> Tensor:
        return ((error @ self.q) * error).sum(-1) + ((control @ self.r) * control).sum(-1)

    @classmethod
    def identify(cls, state: Tensor, control: Tensor, following: Tensor, q: Tensor, r: Tensor) -> "Plant":
        """The least-squares plant for observed steps."""
        known = torch.cat([state, control, torch.ones_like(state[:, :1])], 1).double()
        ridge = 1e-6 * torch.eye(known.shape[1], dtype=known.dtype)
        solution = torch.linalg.solve(known.T @ known + ridge, known.T @ following.double()).T.to(state.dtype)
        a, b, c = solution.split([state.shape[1], control.shape[1], 1], dim=1)
        return cls(a, b, c[:, 0], q, r)


def solve_riccati(plant: Plant) -> Tensor:
    """The fixed point of P = Q + A'PA - A'PB (R + B'PB)^-1 B'PA."""
    a, b, q, r = (matrix.double() for matrix in (plant.a, plant.b, plant.q, plant.r))
    p = q
    for _ in range(10_000):
        previous, p = p, q + a.T @ p @ (a - b @ torch.linalg.solve(r + b.T @ p @ b, b.T @ p @ a))
        if not p.isfinite().all():
            break
        if torch.allclose(p, previous, rtol=1e-12, atol=1e-12):
            return p.to(plant.a.dtype)
    raise InputError(
        "The Riccati equation has no solution: the input cannot stabilise this plant. Use another controller."
    )


class LQR:
    """u = -K (x - r) - F d: the Riccati gain, and the optimal answer to the drift d at the reference."""

    def __init__(self, plant: Plant) -> None:
        self.plant, p = plant, solve_riccati(plant)
        towards = torch.linalg.solve(plant.r + plant.b.T @ p @ plant.b, plant.b.T)
        self.gain = towards @ p @ plant.a
        closed_loop = plant.a - plant.b @ self.gain
        self.feedforward = towards @ torch.linalg.solve(torch.eye(len(p)).to(p) - closed_loop.T, p)

    def __call__(self, state: Tensor, reference: Tensor) -> Tensor:
        return (reference - state) @ self.gain.T - (self.plant.drift(reference) - reference) @ self.feedforward.T


class MPC:
    """Minimises the cost over a horizon, and applies the first input.

    The unforced path comes from `predict`, the learned dynamics. The inputs' effect is the plant's, which
    makes the problem quadratic; for a linear plant it is exact.
    """

    def __init__(self, plant: Plant, horizon: int = 3, predict: Callable[[Tensor], Tensor] | None = None) -> None:
        self.horizon, self.predict = horizon, predict or plant.drift
        responses = [torch.linalg.matrix_power(plant.a, lag) @ plant.b for lag in range(horizon)]
        effect = torch.cat(
            [
                torch.cat([responses[t - s] if s <= t else plant.b * 0 for s in range(horizon)], dim=1)
                for t in range(horizon)
            ]
        )
        q, r = torch.block_diag(*[plant.q] * horizon), torch.block_diag(*[plant.r] * horizon)
        self.gain = torch.linalg.solve(effect.T @ q @ effect + r, effect.T @ q)[: plant.b.shape[1]]

    def __call__(self, state: Tensor, reference: Tensor) -> Tensor:
        errors = []
        for _ in range(self.horizon):
            state = self.predict(state)
            errors.append(reference - state)
        return torch.cat(errors, -1) @ self.gain.T


class SlidingMode:
    """Moves the costed error s by rate * s + switching * tanh(s / boundary) each step, against the drift."""

    def __init__(self, plant: Plant, rate: float = 0.2, switching: float = 0.1, boundary: float = 0.25) -> None:
        self.plant, self.rate, self.switching, self.boundary = plant, rate, switching, boundary
        self.surface = plant.q[plant.q.diagonal() > 0]
        self.inverse = torch.linalg.pinv(self.surface @ plant.b)

    def __call__(self, state: Tensor, reference: Tensor) -> Tensor:
        s = (reference - state) @ self.surface.T
        drift = (self.plant.drift(state) - state) @ self.surface.T
        return (self.rate * s + self.switching * (s / self.boundary).tanh() - drift) @ self.inverse.T


class ActorCritic(nn.Module):
    """A policy and a value network over the error and the plant's drift, trained on the reward -cost."""

    def __init__(self, plant: Plant, width: int = 32) -> None:
        super().__init__()
        self.plant = plant
        states, inputs = plant.b.shape
        self.policy = nn.Sequential(nn.Linear(2 * states, width), nn.Tanh(), nn.Linear(width, inputs))
        self.linear_policy = nn.Linear(2 * states, inputs)
        self.value = nn.Sequential(nn.Linear(2 * states, width), nn.Softplus(), nn.Linear(width, 1))
        with torch.no_grad():
            for layer in (self.policy[-1], self.linear_policy):
                for parameter in layer.parameters():
                    parameter.zero_()
        self.to(plant.a)

    def _observe(self, state: Tensor, reference: Tensor) -> Tensor:
        return torch.cat([reference - state, self.plant.drift(reference) - reference], -1)

    def forward(self, state: Tensor, reference: Tensor) -> Tensor:
        seen = self._observe(state, reference)
        return self.policy(seen) + self.linear_policy(seen)

    def learn(self, states: Tensor, references: Tensor, *, steps: int = 300, discount: float = 0.9) -> "ActorCritic":
        """Roll the policy out on the plant from the given starts, four steps and then the value.

        The critic learns that return; the actor climbs it through the plant.
        """
        actor = [*self.policy.parameters(), *self.linear_policy.parameters()]
        optimiser = torch.optim.Adam(self.parameters(), lr=1e-2)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
        with torch.enable_grad():
            for _ in range(steps):
                index = torch.randint(len(states), (128,))
                state, reference = states[index], references[index]
                estimate = self.value(self._observe(state, reference))[:, 0]
                gain = torch.zeros_like(estimate)
                for lag in range(4):
                    control = self(state, reference)
                    state = self.plant.step(state, control)
                    gain = gain - discount**lag * self.plant.cost(state - reference, control) / len(self.plant.q)
                gain = gain + discount**4 * self.value(self._observe(state, reference))[:, 0].clamp(max=0)
                optimiser.zero_grad()
                (-gain.mean()).backward(inputs=actor)
                (estimate - gain.detach()).square().mean().backward()
                optimiser.step()
                schedule.step()
        return self.requires_grad_(False)


def model_based(name: str, plant: Plant, predict: Callable[[Tensor], Tensor] | None = None) -> Controller:
    """The controllers that need no training."""
    if name == "mpc":
        return MPC(plant, predict=predict)
    return LQR(plant) if name == "lqr" else SlidingMode(plant)
