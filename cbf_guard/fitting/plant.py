"""Identifies how the gate moves the barrier from layer to layer, for the classical controllers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cbf_guard.control.controllers import ActorCritic, Plant
from cbf_guard.control.gating import MAX_GATE, plant_state, reference_for
from cbf_guard.control.prefix import GATE_FLOOR
from cbf_guard.fitting.prefix import steered_logits
from cbf_guard.fitting.rollouts import Rollout, forced_batches
from cbf_guard.hf.layout import input_device
from cbf_guard.steering import PrefixStage

_LATENTS = 3
_ROLLOUTS = 96
_EFFORT_COST = 0.1
_MIN_STEPS = 20


def fit_controllers(stage: PrefixStage, rollouts: Sequence[Rollout], level: float, seed: int) -> dict[str, Tensor]:
    """Try random gates, fit a linear plant to what follows, and train the RL policy on that plant."""
    model, slots = stage.taps.model, len(stage.alphas)
    seen: list[list[tuple[Tensor, ...]]] = [[] for _ in range(slots)]

    def explore(slot: int, shortfall: Tensor, h: Tensor, state: Tensor) -> Tensor:
        gate = torch.empty(len(h)).uniform_(GATE_FLOOR, MAX_GATE)
        seen[slot].append((shortfall.cpu() > 0, h.cpu(), state.cpu(), gate))
        return gate.to(h.device)

    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        exploring = PrefixStage(stage.taps, stage.barrier, stage.prefix, stage.alphas[0], gate_law=explore)
        for _, forced in forced_batches(rollouts[:_ROLLOUTS], input_device(model), budget=512):
            steered_logits(exploring, forced, level, corrections=0, branch_free=True)
        acted, h, states, gates = (
            torch.stack([torch.cat([batch[part] for batch in layer]) for layer in seen]) for part in range(4)
        )
        steps = acted[:-1]
        if steps.sum() < _MIN_STEPS:
            return {}
        standard = torch.cat([stage.prefix[slot].standardise(states[slot][acted[slot]]) for slot in range(slots)])
        _, spread, directions = torch.pca_lowrank(standard, _LATENTS)
        basis = directions / spread * len(standard) ** 0.5
        path = torch.stack([plant_state(stage.prefix[slot], basis, h[slot], states[slot]) for slot in range(slots)])
        q = torch.diag(torch.tensor([1.0] + [0.0] * _LATENTS))
        starts = path[:-1][steps]
        plant = Plant.identify(starts, gates[:-1][steps][:, None], path[1:][steps], q, torch.tensor([[_EFFORT_COST]]))
        policy = ActorCritic(plant).learn(starts, reference_for(starts))
    return {
        "latent_basis": basis,
        **{f"plant.{name}": value for name, value in plant.named().items()},
        **{f"rl.{name}": value for name, value in policy.state_dict().items()},
    }
