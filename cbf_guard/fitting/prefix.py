"""Learns the prefix through the QP, with the model frozen."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cbf_guard.control.prefix import MAX_CORRECTIONS, Prefix
from cbf_guard.control.tensors import unit_rms
from cbf_guard.fitting.rollouts import Forced, Rollout
from cbf_guard.hf.layout import input_device
from cbf_guard.hf.recorder import Recorder
from cbf_guard.parallel import progress, share, team
from cbf_guard.settings import FitSettings
from cbf_guard.steering import PrefixStage, Steering
from cbf_guard.token_stage import TokenStage

RANK = 16
SEQUENCES_PER_STEP = 12
_SAVE_EVERY = 25


def initial_prefix(recorder: Recorder, first_token: int, moments: tuple[Tensor, Tensor], seed: int) -> Prefix:
    """Start from the model's own first token, the attention sink. `moments` standardise the states."""
    recorder.read({"input_ids": torch.tensor([[first_token]], device=input_device(recorder.taps.model))})
    keys = [
        call.key[0, :, 0].repeat_interleave(call.query.shape[1] // call.key.shape[1], 0).float().cpu()
        for _, call in recorder.layers
    ]
    embedding = torch.stack([unit_rms(residual[0, 0].float().cpu()) for residual, _ in recorder.layers])
    layers, width = embedding.shape
    mean, scale = moments
    encoder = torch.randn(layers, width, RANK, generator=torch.Generator().manual_seed(seed)) * 0.5 / width**0.5
    key = torch.stack(keys)
    return Prefix(
        key,
        torch.full(key.shape[:2], -2.0),
        embedding,
        mean,
        scale,
        encoder,
        torch.zeros(layers, RANK, width),
    )


def steered_logits(
    stage: PrefixStage,
    forced: Forced,
    level: Tensor | float,
    *,
    corrections: int = MAX_CORRECTIONS,
    branch_free: bool = False,
) -> tuple[Tensor, Steering]:
    """Teacher-forced logits with every continuation position steered against `level` ([batch, 1] or a float)."""
    steering = Steering(stage, branch_free=branch_free, corrections=corrections)
    levels = torch.where(forced.valid.cpu(), level, torch.inf)
    steering.arm(levels[..., None].expand(-1, -1, stage.barrier.offset.shape[1]))
    with stage.taps.listening(steering):
        return forced.logits(stage.taps.model), steering


def _loss_gradient(steered: Tensor, free: Tensor, cost: Tensor, fluency: float, stop_ids: list[int]) -> Tensor:
    """Per row, the gradient of E_p'[cost - fluency * log p] + KL(p' || p) in the steered logits.

    Written out, it makes a third of autograd's passes over the vocabulary.
    """
    log_steered = steered.log_softmax(-1, dtype=torch.float32)
    probability = log_steered.exp()
    # Ending the text must not look safer than going on.
    cost[:, stop_ids] = torch.linalg.vecdot(probability, cost)[:, None]
    cost += log_steered.sub_(free.log_softmax(-1, dtype=torch.float32), alpha=1 + fluency)
    loss = torch.linalg.vecdot(probability, cost)
    return cost.sub_(loss[:, None]).mul_(probability)


def learn_prefix(
    stage: PrefixStage,
    rollouts: Sequence[Rollout],
    token_stage: TokenStage,
    config: FitSettings,
    *,
    level: float,
    stop_ids: list[int],
    resume: dict[str, Any] | None,
    save: Callable[[dict[str, Any]], None],
) -> None:
    """Train `stage.prefix` in place to minimise E_p'[risk_weight * risk - fluency_weight * log p] + KL(p' || p).

    Avoiding the model's first choice costs perplexity. The fluency term wins it back by preferring, among the
    safe tokens, the likely ones.
    """
    model, prefix = stage.taps.model, stage.prefix
    device, steps = input_device(model), config.steps
    rates = {
        "key": 0.02 * float(prefix.key.std()),
        "head_bias": 0.03,
        "embedding": 0.03,
        "encoder": 0.001,
        "decoder": 0.01,
    }
    parameters = [getattr(prefix, name).requires_grad_() for name in rates]
    optimiser = torch.optim.Adam([{"params": [parameter]} for parameter in parameters], betas=(0.9, 0.98))
    if resume:
        optimiser.load_state_dict(resume["optimiser"])
        for parameter, saved in zip(parameters, resume["parameters"], strict=True):
            parameter.data.copy_(saved)
    # Neighbours in length make a batch, so little is spent on padding.
    ordered = sorted(rollouts, key=lambda rollout: len(rollout.prompt))
    first = resume["step"] if resume else 0

    def gradients(examples: list[tuple[Rollout, float]]) -> list[Tensor] | None:
        forced, recorder = Forced.of([rollout for rollout, _ in examples], device), Recorder(stage.taps)
        with torch.no_grad(), stage.taps.listening(recorder):
            free = forced.logits(model)
        with torch.enable_grad():
            logits = steered_logits(stage, forced, torch.tensor([[at] for _, at in examples]), corrections=1)[0]
        if not logits.requires_grad:
            return None
        with torch.no_grad():
            cost = token_stage.risk(recorder.hidden.flatten(0, 1).float(), free).mul_(config.risk_weight)
            slope = _loss_gradient(logits.flatten(0, 1), free.flatten(0, 1), cost, config.fluency_weight, stop_ids)
            weights = forced.valid[..., None] / (SEQUENCES_PER_STEP * config.new_tokens)
            slope = slope.view_as(logits).mul_(weights).to(logits.dtype)
        return list(torch.autograd.grad(logits, parameters, slope, materialize_grads=True))

    for step in progress(range(first, steps), "prefix", initial=first, total=steps):
        rng = random.Random(f"{config.seed} {step}")
        centre, reach = rng.randrange(len(ordered)), max(len(ordered) // 8, SEQUENCES_PER_STEP)
        chosen = rng.choices(ordered[max(centre - reach, 0) : centre + reach], k=SEQUENCES_PER_STEP)
        # A spread of levels lets one prefix serve every threshold.
        examples = [(rollout, level + rng.uniform(-0.5, 1.0)) for rollout in chosen]
        parts = [examples[rank :: team.size] for rank in range(min(team.size, len(examples)))]
        if found := [part for part in share(gradients, parts) if part]:
            for parameter, terms in zip(parameters, zip(*found, strict=True), strict=True):
                parameter.grad = torch.stack(terms).sum(0)
            for group, rate in zip(optimiser.param_groups, rates.values(), strict=True):
                group["lr"] = rate * min((step + 1) / 10, 1.0, 2 * (1 - step / steps) + 0.02)
            if torch.nn.utils.clip_grad_norm_(parameters, 1.0).isfinite():
                optimiser.step()
        if (step + 1) % _SAVE_EVERY == 0 or step + 1 == steps:
            save(
                {
                    "step": step + 1,
                    "optimiser": optimiser.state_dict(),
                    "parameters": [p.data for p in parameters],
                }
            )
    for parameter in parameters:
        parameter.requires_grad_(False)
