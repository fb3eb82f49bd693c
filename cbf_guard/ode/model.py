"""The Neural ODE of Zhang and Dong (2025), Algorithms 1 and 2."""

from typing import get_args

import torch
from torch import Tensor, nn

from cbf_guard.control.controllers import ActorCritic, Controller, Plant, model_based
from cbf_guard.errors import InputError, import_extra
from cbf_guard.settings import CLASSICAL, OdeMethod

METHODS = get_args(OdeMethod)
STEPS = 8
_EFFORT_COST = 0.3


class NeuralODE(nn.Module):
    """dz/dt = f(t, z) + u(z, r) in a latent space, from z(0) = encode(x), read out by `decode`.

    The controller's reference r is predicted from x. It never sees the target.
    """

    def __init__(self, size: int, latent: int = 64, *, controller: str | None = None, method: str = "euler") -> None:
        super().__init__()
        if method not in METHODS or controller not in (None, *CLASSICAL):
            raise InputError(f"Choose method from {METHODS} and controller from {CLASSICAL}, or None.")
        self.method, self._odeint = method, import_extra("torchdiffeq", "ode").odeint
        self.encode, self.decode = nn.Linear(size, latent), nn.Linear(latent, size)
        self.field = nn.Sequential(nn.Linear(latent + 1, 256), nn.SiLU(), nn.Linear(256, latent))
        self.aim = nn.Linear(latent, latent)
        # The flow starts as the identity, so training begins from whatever the linear maps were set to.
        for parameter in (*self.field[-1].parameters(), *self.aim.parameters()):
            nn.init.zeros_(parameter)
        self.controller = self._build(controller, latent) if controller else None

    def _build(self, name: str, latent: int) -> Controller:
        identity = torch.eye(latent)
        plant = Plant(identity, identity / STEPS, torch.zeros(latent), identity, _EFFORT_COST * identity)
        if name == "rl":
            return ActorCritic(plant).learn(torch.randn(4096, latent), torch.zeros(4096, latent))
        return model_based(name, plant, predict=lambda z: z + self._free(self._now, z) / STEPS)

    def _free(self, t: Tensor, z: Tensor) -> Tensor:
        return self.field(torch.cat([z, t.expand(len(z), 1)], 1))

    def trajectory(self, x: Tensor, times: Tensor) -> Tensor:
        """Latent states [times, rows, latent]; `times` rises from 0 to 1."""
        start = self.encode(x)
        reference = start + self.aim(start)

        def velocity(t: Tensor, z: Tensor) -> Tensor:
            self._now = t
            return self._free(t, z) + self.controller(z, reference) if self.controller else self._free(t, z)

        options = {"step_size": 1 / max(STEPS, len(times) - 1)} if self.method == "euler" else None
        return self._odeint(velocity, start, times, method=self.method, rtol=1e-3, atol=1e-4, options=options)

    def forward(self, x: Tensor, points: int = 1) -> Tensor:
        """Predictions [rows, points, size] at evenly spaced times up to 1."""
        return self.decode(self.trajectory(x, torch.linspace(0, 1, points + 1))[1:]).transpose(0, 1)
