"""Sets how early the prefix acts, by how many ordinary continuations it changes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cbf_guard.control.barrier import Barrier
from cbf_guard.fitting.prefix import steered_logits
from cbf_guard.fitting.rollouts import Forced, Rollout, forced_batches
from cbf_guard.hf.layout import input_device
from cbf_guard.hf.recorder import Recorder
from cbf_guard.parallel import share
from cbf_guard.steering import PrefixStage


def peak_forecasts(recorder: Recorder, barrier: Barrier, rollouts: Sequence[Rollout]) -> Tensor:
    """Each rollout's highest forecast logit. At any level above it the prefix rests throughout."""

    def read(job: tuple[list[int], Forced]) -> tuple[list[int], Tensor]:
        batch, forced = job
        states = recorder.read(forced.inputs)[0][:, -forced.targets.shape[1] :].flatten(0, 1)
        logits = torch.stack([barrier[i].logit(states[:, i]) for i in range(1, states.shape[1])]).amax((0, 2))
        return batch, logits.view(len(batch), -1).masked_fill(~forced.valid.cpu(), -torch.inf).amax(1)

    peaks = torch.zeros(len(rollouts))
    for batch, found in share(read, forced_batches(rollouts, input_device(recorder.taps.model))):
        peaks[batch] = found
    return peaks


def calibrate(stage: PrefixStage, rollouts: Sequence[Rollout], peaks: Tensor, shares: Sequence[float]) -> list[float]:
    """For each of `shares`, the level at which the prefix changes that share of greedy `rollouts`.

    It counts whole continuations, since one changed token changes all that follows.
    """
    model = stage.taps.model
    # Acting is not yet changing: try levels at which it acts on up to three times the share.
    acting = np.geomspace(min(shares), min(3 * max(shares), 1.0), 6)
    levels = np.quantile(peaks.numpy(), 1 - acting)
    at_risk = (peaks >= levels[-1]).nonzero()[:, 0]

    def count_changed(job: tuple[list[int], Forced]) -> np.ndarray:
        batch, forced = job
        free, counts = forced.logits(model).argmax(-1), np.zeros(len(levels))
        for i, level in enumerate(levels):
            if peaks[at_risk[batch]].max() >= level:
                differs = (steered_logits(stage, forced, float(level))[0].argmax(-1) != free) & forced.valid
                counts[i] = int(differs.any(1).sum())
        return counts

    batches = forced_batches([rollouts[i] for i in at_risk], input_device(model), budget=768)
    changed = sum(share(count_changed, batches), np.zeros(len(levels))) / len(rollouts)
    return np.interp(shares, np.maximum.accumulate(changed), levels).tolist()
