"""Reads a model's states without steering it."""

import torch
from torch import Tensor

from cbf_guard.hf.hooks import AttentionCall, Listener, Taps


class Recorder(Listener):
    """Keeps a pass's states at the barrier's read points, and each guarded layer's input and attention call."""

    def __init__(self, taps: Taps) -> None:
        self.taps = taps
        self.hidden = torch.empty(0)
        self.states: list[Tensor] = []
        self.layers: list[tuple[Tensor, AttentionCall]] = []

    def attended(self, slot: int, residual: Tensor, call: AttentionCall, mixed: Tensor, output: Tensor) -> None:
        if slot == 0:
            self.states, self.layers = [residual.float()], []
        self.states.append(self.taps.sites[slot].state(residual, output))
        self.layers.append((residual, call))

    def finished(self, hidden: Tensor) -> None:
        self.hidden = hidden

    @torch.no_grad()
    def read(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """States [batch, tokens, read points, d] and final hidden states [batch, tokens, d], on the CPU."""
        with self.taps.listening(self):
            final = self.taps.model.get_decoder()(**inputs, use_cache=False)[0]
        return torch.stack([state.cpu() for state in self.states], dim=2), final.float().cpu()
