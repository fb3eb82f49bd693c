"""The classical controllers as nominal laws for the prefix's gate.

Time is the guarded layer, the state is h with a few latent coordinates, the input is the gate, and the
reference is a safe margin. The QP filters whatever they propose.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from cbf_guard.control.controllers import ActorCritic, Controller, Plant, model_based
from cbf_guard.control.prefix import GATE_FLOOR, Prefix
from cbf_guard.errors import ProfileError

SAFE_MARGIN = 0.5
MAX_GATE = 3.0

GateLaw = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""(slot, shortfall [rows], unsteered h [rows], state [rows, d]) -> nominal gate [rows]."""


def plant_state(prefix: Prefix, basis: Tensor, h: Tensor, state: Tensor) -> Tensor:
    """[rows, 1 + latent coordinates], for one layer's `prefix`."""
    return torch.cat([h[:, None], prefix.standardise(state) @ basis], 1)


def reference_for(states: Tensor) -> Tensor:
    reference = torch.zeros_like(states)
    reference[:, 0] = SAFE_MARGIN
    return reference


def gate_law(name: str, prefix: Prefix, extras: dict[str, Tensor]) -> GateLaw | None:
    """The named controller on a profile's plant; None for the learned default."""
    if name == "learned":
        return None
    if "latent_basis" not in extras:
        raise ProfileError(f'This profile has no plant for the controller "{name}": its fit steered too few states.')

    @cache
    def on(device: torch.device) -> tuple[Controller, Prefix, Tensor]:
        def stored(group: str) -> dict[str, Tensor]:
            return {key.removeprefix(group): value.to(device) for key, value in extras.items() if key.startswith(group)}

        plant = Plant(**stored("plant."))
        controller: Controller
        if name == "rl":
            # Building a network draws random numbers, which must not shift the user's sampling.
            with torch.random.fork_rng([]):
                controller = network = ActorCritic(plant).requires_grad_(False)
            network.load_state_dict(stored("rl."))
        else:
            controller = model_based(name, plant)
        return controller, prefix.to(device), extras["latent_basis"].to(device)

    def law(slot: int, shortfall: Tensor, h: Tensor, state: Tensor) -> Tensor:
        controller, placed, basis = on(state.device)
        # Positions that are left alone have an infinite h.
        current = plant_state(placed[slot], basis, h.clamp(max=SAFE_MARGIN), state)
        return controller(current, reference_for(current))[:, 0].clamp(GATE_FLOOR, MAX_GATE)

    on(torch.device("cpu"))
    return law
