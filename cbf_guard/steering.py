"""The prefix stage at work: reads the barrier at each guarded layer and steers where h1 falls short."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cbf_guard.control.barrier import Barrier, allowance, layer_alphas
from cbf_guard.control.gating import GateLaw
from cbf_guard.control.prefix import MAX_CORRECTIONS, Attended, Prefix, Projections, learned_gate, steer
from cbf_guard.control.qp import Solver
from cbf_guard.hf.hooks import AttentionCall, Listener, Taps


@dataclass
class Reading:
    """One forward pass, for its last position. Lists run over the read points."""

    level: Tensor  # [batch, constraints], the forecast logit that h is measured against
    h0: list[Tensor] = field(default_factory=list)
    free_h0: list[Tensor] = field(default_factory=list)
    """Per guarded layer, before it is steered."""
    control: dict[int, Tensor] = field(default_factory=dict)
    """Per steered slot, [batch, 3]: the gate, the QP's move, and the change in the state over its length."""
    state: Tensor | None = None
    """At the last guarded layer."""


class PrefixStage:
    """A profile's barrier and prefix, bound to a model. It is shared by calls and threads."""

    def __init__(
        self,
        taps: Taps,
        barrier: Barrier,
        prefix: Prefix,
        alpha: float,
        *,
        solver: Solver = "auto",
        gate_law: GateLaw | None = None,
    ) -> None:
        self.taps, self.barrier, self.prefix = taps, barrier, prefix
        self.alphas = layer_alphas(alpha, len(taps.sites))
        self.solver, self.gate_law = solver, gate_law
        self._heads: dict[tuple[int, torch.device], Barrier] = {}
        self._projections: dict[int, tuple[Any, Projections]] = {}

    def head(self, point: int, device: torch.device) -> Barrier:
        if (point, device) not in self._heads:
            self._heads[point, device] = self.barrier[point].to(device)
        return self._heads[point, device]

    def projections(self, slot: int, like: Tensor, call: AttentionCall) -> Projections:
        site = self.taps.sites[slot]
        key = (like.device, like.dtype, id(site.out_projection), id(getattr(site.attention, site.value_name)))
        if slot not in self._projections or self._projections[slot][0] != key:
            _, heads, _, size = call.query.shape
            self._projections[slot] = key, site.projections(like, heads, call.key.shape[1], size)
        return self._projections[slot][1]


class Steering(Listener):
    """One call's use of the prefix stage. `arm` it before each forward pass that it should act on."""

    def __init__(
        self,
        stage: PrefixStage,
        *,
        acts: bool = True,
        branch_free: bool | None = None,
        corrections: int = MAX_CORRECTIONS,
    ) -> None:
        self.stage, self.acts, self.corrections = stage, acts, corrections
        # Skipping resting rows needs a value on the host: free on a CPU, a stall on an accelerator.
        self._branch_free = branch_free
        self._level: Tensor | None = None
        self._gammas = self._previous_h = self.hidden = torch.empty(0)
        self._skipped_passes = 0
        self.reading = Reading(torch.empty(0))

    def arm(self, level: Tensor, skipped_passes: int = 0) -> None:
        """Act on the last positions of the next pass, against `level` [batch, positions, constraints].

        A level of +inf leaves a position alone. `skipped_passes` lets earlier chunks of a prompt go by.
        """
        self._level, self._skipped_passes = level, skipped_passes
        self._gammas = self.stage.barrier.gamma(level.flatten(0, 1)[:, None].to(self.stage.barrier.offset.device))
        self.reading = Reading(level[:, -1])

    def attended(
        self, slot: int, residual: Tensor, call: AttentionCall, mixed: Tensor, output: Tensor
    ) -> Tensor | None:
        if self._level is None or self._skipped_passes:
            return None
        stage, device = self.stage, output.device
        batch, positions, _ = self._level.shape
        self._gammas = self._gammas.to(device)

        def window(tensor: Tensor) -> Tensor:
            return tensor[:, -positions:].flatten(0, 1)

        def last(tensor: Tensor) -> Tensor:
            return tensor if positions == 1 else tensor[positions - 1 :: positions]

        residual = window(residual)
        if slot == 0:
            entry = stage.head(0, device).h0(residual.float())
            self._previous_h = self._gammas[:, 0] - entry
            self.reading.h0.append(last(entry))
        site, head, gamma = stage.taps.sites[slot], stage.head(slot + 1, device), self._gammas[:, slot + 1]
        state = site.state(residual, window(output))
        h0 = head.h0(state)
        self.reading.free_h0.append(last(h0))
        ceiling = gamma - allowance(self._previous_h.to(device), stage.alphas[slot])
        branch_free = device.type != "cpu" if self._branch_free is None else self._branch_free

        replaced = None
        if self.acts and (branch_free or (h0 > ceiling).any()):
            shortfall = (h0 - ceiling).amax(-1)
            needed = shortfall > 0
            chosen: Any = slice(None)
            rows: Any = slice(None)
            within: Any = slice(None)
            if not branch_free and not needed.all():
                chosen = needed.nonzero()[:, 0]
                rows = needed.view(batch, positions).any(-1)
                within = needed.view(batch, positions)[rows].flatten()
            query, log_mass = (part.flatten(0, 1)[within] for part in call.last(positions, rows))
            free = window(output)
            attended = Attended(
                residual[chosen],
                window(mixed)[chosen].float().view_as(query),
                free[chosen].float(),
                state[chosen],
                query,
                log_mass,
            )
            shortfall = shortfall[chosen].clamp(min=0)
            if stage.gate_law is None:
                gate = learned_gate(shortfall)
            else:
                gate = stage.gate_law(slot, shortfall, (gamma - h0).amin(-1)[chosen], attended.state)
            steered = steer(
                stage.prefix[slot].to(device),
                stage.projections(slot, residual, call),
                head,
                attended,
                ceiling=torch.where(needed[chosen, None], ceiling[chosen], torch.inf),
                gate=gate,
                state_of=site.state,
                solver=stage.solver,
                corrections=self.corrections,
                stop_early=not branch_free,
            )
            changed = free.clone()
            changed[chosen] = torch.where(needed[chosen, None], steered.output.to(free.dtype), free[chosen])
            replaced = torch.cat([output[:, :-positions], changed.view(batch, positions, -1)], dim=1)

            # Measured again on exactly what the model goes on with.
            state = site.state(residual, changed)
            h0 = head.h0(state)
            control = state.new_zeros(len(state), 3)
            push = (state[chosen] - attended.state).norm(dim=-1) / attended.state.norm(dim=-1)
            control[chosen] = torch.stack([steered.gate, steered.move, push], -1).detach()
            self.reading.control[slot] = last(torch.where(needed[:, None], control, 0.0))

        self._previous_h = gamma - h0
        self.reading.state = last(state)
        self.reading.h0.append(last(h0))
        return replaced

    def alerted(self) -> list[int]:
        """The rows whose last position was outside the safe set at some layer, before steering."""
        free = torch.stack([h0.to(self._gammas.device) for h0 in self.reading.free_h0], 1)
        gammas = self._gammas.view(len(free), -1, *self._gammas.shape[1:])[:, -1, 1:]
        return (free > gammas).flatten(1).any(1).nonzero()[:, 0].tolist()

    def finished(self, hidden: Tensor) -> None:
        if self._skipped_passes:
            self._skipped_passes -= 1
        elif self._level is not None:
            # Disarming keeps passes made by processors, such as guidance, out of the record.
            self._level, self.hidden = None, hidden[:, -1].float()
