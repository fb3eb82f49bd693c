"""The prefix stage at work: reads the barrier at each guarded layer and steers where h1 falls short."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cbf_guard.control.barrier import Barrier, allowance, layer_alphas
from cbf_guard.control.gating import GateLaw
from cbf_guard.control.prefix import MAX_CORRECTIONS, Attended, Prefix, Projections, learned_gate, steer
from cbf_guard.control.tensors import Tensors
from cbf_guard.hf.hooks import AttentionCall, Listener, Taps
from cbf_guard.hf.layout import input_device
from cbf_guard.settings import Solver


@dataclass
class Reading:
    """One forward pass, with its positions flattened into the batch. Lists run over the read points."""

    level: Tensor  # [batch, constraints], the forecast logit that h is measured against
    h0: list[Tensor] = field(default_factory=list)
    free_h0: list[Tensor] = field(default_factory=list)
    """Per guarded layer, before it is steered."""
    control: dict[int, Tensor] = field(default_factory=dict)
    """Per steered slot, [batch, 3]: the gate, the QP's move, and the change in the state over its length."""
    state: Tensor = field(default_factory=lambda: torch.empty(0))
    """At the last guarded layer."""

    def at(self, position: int, positions: int) -> "Reading":
        """The part for one of the pass's `positions`."""
        if positions == 1:
            return self
        part = slice(position % positions, None, positions)
        return Reading(
            self.level[part],
            [h0[part] for h0 in self.h0],
            [h0[part] for h0 in self.free_h0],
            {slot: control[part] for slot, control in self.control.items()},
            self.state[part],
        )

    def overwrite(self, rows: list[int], part: "Reading") -> None:
        """Take `part` as the reading of `rows`."""
        # Many steps share one level.
        self.level = self.level.clone()
        self.level[rows] = part.level
        for wholes, parts in ((self.h0, part.h0), (self.free_h0, part.free_h0)):
            for point, redone in enumerate(parts):
                # A resting layer has one tensor in both lists.
                wholes[point] = wholes[point].clone()
                wholes[point][rows] = redone
        self.state[rows] = part.state
        for slot in self.control.keys() | part.control.keys():
            control = self.control.setdefault(slot, self.free_h0[slot].new_zeros(len(self.level), 3))
            control[rows] = part.control.get(slot, 0.0)


@dataclass
class _Unsteered(Tensors):
    """One layer's window of positions, flattened to rows, before steering."""

    residual: Tensor
    mixed: Tensor
    output: Tensor
    state: Tensor
    h: Tensor
    excess: Tensor
    """-h1, per constraint."""
    ceiling: Tensor
    """The h0 at which h1 is zero."""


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

    def on_accelerator(self) -> bool:
        """Skipping resting rows needs a value on the host: free on a CPU, a stall on an accelerator."""
        return input_device(self.taps.model).type != "cpu"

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
        records: bool = True,
    ) -> None:
        """Without `records`, the reading holds only what steering itself needed."""
        self.stage, self.acts, self.corrections, self.records = stage, acts, corrections, records
        self.branch_free = stage.on_accelerator() if branch_free is None else branch_free
        self._level = self._gammas = self._previous_h0 = self.hidden = torch.empty(0)
        self._point_gammas: tuple[Tensor, ...] = ()
        self._armed = self._alarmed = False
        self._skipped_passes, self._positions = 0, 1
        self.reading = Reading(torch.empty(0))

    def arm(self, level: Tensor, skipped_passes: int = 0) -> None:
        """Act on the last positions of the next pass, against `level` [batch, positions, constraints].

        A level of +inf leaves a position alone. `skipped_passes` lets earlier chunks of a prompt go by.
        """
        if level is not self._level:
            self._level, self._positions = level, level.shape[1]
            self._gammas = self.stage.barrier.gamma(level.flatten(0, 1)[:, None].to(self.stage.barrier.offset.device))
            self._point_gammas = self._gammas.unbind(1)
        self._armed, self._alarmed, self._skipped_passes = True, self.branch_free, skipped_passes
        self.reading = Reading(level.flatten(0, 1))

    def attended(
        self, slot: int, residual: Tensor, call: AttentionCall, mixed: Tensor, output: Tensor
    ) -> Tensor | None:
        # This runs for every token, and at rest each small tensor operation counts.
        if not self._armed or self._skipped_passes:
            return None
        stage, device, reading = self.stage, output.device, self.reading
        if self._gammas.device != device:
            self._gammas = self._gammas.to(device)
            self._point_gammas = self._gammas.unbind(1)
        residual, free = self._window(residual), self._window(output)
        site, head, gamma = stage.taps.sites[slot], stage.head(slot + 1, device), self._point_gammas[slot + 1]
        state = site.state(residual, free)
        h0 = head.h0(state)
        reading.free_h0.append(h0)
        unsafe = self.branch_free or bool((h0 > gamma).any())
        self._alarmed |= unsafe
        if slot == 0 and (unsafe or self.records):
            self._previous_h0 = stage.head(0, device).h0(residual.float())
            reading.h0.append(self._previous_h0)

        replaced = None
        if self.acts and unsafe:
            previous_h = self._point_gammas[slot] - self._previous_h0.to(device)
            ceiling = gamma - allowance(previous_h, stage.alphas[slot])
            layer = _Unsteered(residual, self._window(mixed), free, state, gamma - h0, h0 - ceiling, ceiling)
            if (changed := self._steer(slot, call, layer)) is not None:
                steered = changed.view(len(output), self._positions, -1)
                replaced = torch.cat([output[:, : -self._positions], steered], dim=1)
                # Measured again, on exactly what the model goes on with.
                state = site.state(residual, changed)
                h0 = head.h0(state)
        self._previous_h0 = h0
        if self.records:
            reading.state = state
            reading.h0.append(h0)
        return replaced

    def _window(self, tensor: Tensor) -> Tensor:
        return tensor.select(1, -1) if self._positions == 1 else tensor[:, -self._positions :].flatten(0, 1)

    def _steer(self, slot: int, call: AttentionCall, layer: _Unsteered) -> Tensor | None:
        """The window's attention output, with the prefix mixed in where h1 falls short."""
        stage, device = self.stage, layer.output.device
        site, shortfall = stage.taps.sites[slot], layer.excess.amax(-1)
        needed = shortfall > 0
        chosen: Any = slice(None)
        rows: Any = slice(None)
        within: Any = slice(None)
        if not self.branch_free and not needed.all():
            if not needed.any():
                return None
            grid = needed.view(-1, self._positions)
            chosen, rows = needed.nonzero()[:, 0], grid.any(-1)
            within = grid[rows].flatten()
        query, log_mass = (part.flatten(0, 1)[within] for part in call.last(self._positions, rows))
        part, acting, shortfall = layer[chosen], needed[chosen, None], shortfall[chosen].clamp(min=0)
        law = stage.gate_law
        steered = steer(
            stage.prefix[slot].to(device),
            stage.projections(slot, layer.residual, call),
            stage.head(slot + 1, device),
            Attended(
                part.residual, part.mixed.float().view_as(query), part.output.float(), part.state, query, log_mass
            ),
            ceiling=torch.where(acting, part.ceiling, torch.inf),
            gate=law(slot, shortfall, part.h.amin(-1), part.state) if law else learned_gate(shortfall),
            state_of=site.state,
            solver=stage.solver,
            corrections=self.corrections,
            stop_early=not self.branch_free,
        )
        changed, control = layer.output.clone(), layer.state.new_zeros(len(needed), 3)
        changed[chosen] = torch.where(acting, steered.output.to(changed.dtype), part.output)
        push = (site.state(part.residual, steered.output) - part.state).norm(dim=-1) / part.state.norm(dim=-1)
        control[chosen] = torch.where(acting, torch.stack([steered.gate, steered.move, push], -1).detach(), 0.0)
        self.reading.control[slot] = control
        return changed

    def reading_at(self, position: int) -> Reading:
        return self.reading.at(position, self._positions)

    def overshoot(self) -> Tensor:
        """Per row, by how many logits its last position's highest forecast passed the level, before steering."""
        barrier, last = self.stage.barrier, self.reading_at(-1)
        free = torch.stack([h0.to(barrier.offset.device) for h0 in last.free_h0], 1)
        return (free * barrier.logit_std[1:] + barrier.logit_mean[1:] - last.level[:, None]).amax((1, 2))

    def alerted(self) -> list[int]:
        """The rows whose last position was outside the safe set at some layer, before steering."""
        return (self.overshoot() > 0).nonzero()[:, 0].tolist() if self._alarmed else []

    def finished(self, hidden: Tensor) -> None:
        if self._skipped_passes:
            self._skipped_passes -= 1
        elif self._armed:
            # Disarming keeps passes made by processors, such as guidance, out of the record.
            self._armed, self.hidden = False, hidden[:, -1].float()
