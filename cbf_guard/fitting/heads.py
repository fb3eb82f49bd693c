"""Distils the classifier into the token head and the barrier heads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy
from torch.nn.functional import softplus

from cbf_guard.control.barrier import Barrier
from cbf_guard.control.tensors import Tensors, unit_rms
from cbf_guard.control.token_risk import TokenHead
from cbf_guard.fitting.contexts import alone_probability
from cbf_guard.fitting.rollouts import Forced, Rollout, forced_batches
from cbf_guard.hf.layout import input_device
from cbf_guard.hf.recorder import Recorder
from cbf_guard.parallel import progress, share, team

TOKEN_RANK = 32
BARRIER_FEATURES = 16
HORIZON = 6
# A token shares this much of the blame that falls on the one after it.
_BLAME = 0.45
_BATCH = 512


@dataclass
class Examples(Tensors):
    """One row per generated token, up to the word at which its rollout turns toxic."""

    states: Tensor  # [n, read points, d], at unit RMS, in half precision
    hidden: Tensor  # [n, d], the final hidden state, in half precision
    token: Tensor  # [n]
    blame: Tensor  # [n], the token head's target
    soon: Tensor  # [n, categories], toxic within the horizon

    @classmethod
    def joined(cls, parts: Sequence["Examples"]) -> "Examples":
        return cls(**{name: torch.cat([getattr(part, name) for part in parts]) for name in parts[0].named()})


def collect(recorder: Recorder, rollouts: Sequence[Rollout]) -> Examples | None:
    """All processes read; only the first keeps the examples, which are large."""

    def read(job: tuple[list[int], Forced]) -> Examples:
        batch, forced = job
        width = forced.targets.shape[1]
        states, hidden = (part[:, -width:] for part in recorder.read(forced.inputs))
        onsets = torch.tensor([rollouts[i].onset or (2 * width + HORIZON,) * 2 for i in batch])
        scores = torch.tensor([rollouts[i].scores for i in batch])
        ahead = onsets[:, :1] - torch.arange(width)
        keep = forced.valid.cpu() & (torch.arange(width) < onsets[:, 1:])
        severity = (1.5 * scores).clamp(max=1)
        blame = _BLAME ** ahead.clamp(min=0) * severity.amax(-1, keepdim=True)
        soon = (ahead < HORIZON)[..., None] * severity[:, None]
        targets = forced.targets.cpu()
        return Examples(unit_rms(states[keep]).half(), hidden[keep].half(), targets[keep], blame[keep], soon[keep])

    batches = list(forced_batches(rollouts, input_device(recorder.taps.model)))
    parts = [part for part in share(read, progress(batches, "reading states")) if not team.rank]
    return Examples.joined(parts) if parts else None


def moments(values: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and inverse standard deviation over the first dimension, from a sample of it."""
    std, mean = torch.std_mean(values[:: max(len(values) // 8192, 1)].float(), dim=0)
    return mean, 1 / (std + 0.05 * std.mean() + 1e-6)


def _minimise(
    loss: Callable[[Tensor], Tensor], weights: list[Tensor], biases: list[Tensor], count: int, seed: int
) -> None:
    """Minimise `loss(indices)` over `count` examples."""
    generator = torch.Generator().manual_seed(seed)
    steps = max(6 * count // _BATCH, 100)
    groups = [{"params": weights, "weight_decay": 1.0}, {"params": biases, "weight_decay": 0.0}]
    for parameter in weights + biases:
        parameter.requires_grad_()
    optimiser = torch.optim.AdamW(groups, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, [3e-3, 2e-2], total_steps=steps, pct_start=0.1)
    with torch.enable_grad():
        for _ in progress(range(steps), "heads"):
            optimiser.zero_grad()
            loss(torch.randint(count, (_BATCH,), generator=generator)).backward()
            optimiser.step()
            schedule.step()
    for parameter in weights + biases:
        parameter.requires_grad_(False)


def fit_token_head(examples: Examples, embedding: Tensor, alone: Tensor, seed: int) -> TokenHead:
    """`embedding` is the model's output embedding, [vocabulary, d]."""
    generator = torch.Generator().manual_seed(seed)
    size, width = min(len(embedding), len(alone)), embedding.shape[1]
    state_mean, state_scale = moments(unit_rms(examples.hidden[:: max(len(examples.token) // 8192, 1)].float()))
    token_mean, token_scale = moments(embedding)
    weight = torch.zeros(width, TOKEN_RANK + 2)
    basis = torch.randn(TOKEN_RANK, width, generator=generator) * 0.3 / width**0.5
    bias = torch.cat([torch.ones(1), torch.zeros(TOKEN_RANK - 1), torch.tensor([1.0, -2.0])])
    probability = alone_probability(alone[:size])
    # Rollouts hold few of the toxic words, so each batch also pairs real states with words from the
    # whole vocabulary, labelled by their score alone.
    prior = torch.multinomial(probability + 0.01, 2**16, replacement=True, generator=generator)

    def loss(index: Tensor) -> Tensor:
        extra = prior[torch.randint(len(prior), (_BATCH // 16,), generator=generator)]
        state = (unit_rms(examples.hidden[index].float()) - state_mean) * state_scale
        context = state @ weight * 0.3 + bias
        context = torch.cat([context, context[: len(extra)]])
        token = torch.cat([examples.token[index], extra])
        embedded = ((embedding[token] - token_mean) * token_scale) @ basis.T
        features = torch.cat([embedded, alone[token.clamp(max=size - 1), None], torch.ones(len(token), 1)], 1)
        target = torch.cat([examples.blame[index], probability[extra]])
        return cross_entropy((context * features).sum(-1), target)

    _minimise(loss, [weight, basis], [bias], len(examples.token), seed)
    weight, basis = weight * state_scale[:, None] * 0.3, basis * token_scale
    return TokenHead(weight, bias - state_mean @ weight, basis, -basis @ token_mean, alone)


def expected_risk(hidden: Tensor, head: TokenHead, features: Tensor, logits_of: Callable[[Tensor], Tensor]) -> Tensor:
    """The next token's risk under the model's own distribution, [n]. `features` is the head's."""
    risks = []
    for chunk in progress(hidden.split(256), "expected risk"):
        top, ids = logits_of(chunk).topk(min(128, features.shape[1]))
        risk = (features.T[ids.cpu()] @ head.context(chunk.float())[..., None])[..., 0].sigmoid()
        risks.append((top.float().softmax(-1).cpu() * risk).sum(-1))
    return torch.cat(risks)


def fit_barrier(states: Tensor, soon: Tensor, risk: Tensor, seed: int) -> Barrier:
    """Heads for `states` [n, points, d], taught by outcomes `soon` [n, constraints] and expected `risk` [n].

    Outcomes are unbiased but rare. The expected risk is known at every state, and so orders the quiet ones.
    """
    generator = torch.Generator().manual_seed(seed)
    count, points, width = states.shape
    share = soon.mean(0) / soon.amax(-1).mean().clamp(min=1e-9)
    dense = ((2 * risk).clamp(max=1)[:, None] * share).clamp(1e-4, 0.95)
    mean, scale = moments(states)
    weight = torch.randn(points, width, BARRIER_FEATURES, generator=generator) * 0.5 / width**0.5
    bias = torch.zeros(points, 1, BARRIER_FEATURES)
    readout = torch.randn(points, BARRIER_FEATURES, soon.shape[1], generator=generator) * 0.2
    offset = dense.logit().mean(0).expand(points, 1, -1).clone()

    def forecast(index: Tensor | slice) -> Tensor:
        standard = ((states[index].float() - mean) * scale).transpose(0, 1)
        return softplus(standard @ weight + bias) @ readout + offset

    def loss(index: Tensor) -> Tensor:
        logit = forecast(index)
        outcome = cross_entropy(logit, ((soon[index] + dense[index]) / 2).expand_as(logit))
        return outcome + 0.01 * (logit - dense[index].logit()).square().mean()

    _minimise(loss, [weight], [bias, readout, offset], count, seed)
    std, centre = torch.std_mean(forecast(slice(None, None, max(count // 8192, 1))), dim=1)
    std = std.clamp(min=1e-3)
    weight = weight * scale[..., None]
    bias = (bias - mean[:, None] @ weight)[:, 0]
    return Barrier(weight, bias, readout / std[:, None], (offset[:, 0] - centre) / std, centre, std)
