"""Trains the Neural ODE, beside two baselines on the same split."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import mse_loss
from tqdm import tqdm

from cbf_guard.errors import InputError
from cbf_guard.ode.model import NeuralODE
from cbf_guard.settings import MIN_ODE_PAIRS

_RIDGES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0)


@dataclass
class OdeResult:
    model: NeuralODE
    losses: dict[str, dict[str, float]]
    """Mean squared error of "ode", "ridge" and "mean", each on "training" and "validation"."""
    history: list[dict[str, float]]
    """The ODE's training and validation loss after each epoch."""
    validation: Tensor
    """Indices of the validation rows."""


def _ridge(x: Tensor, y: Tensor, strength: float) -> tuple[Tensor, Tensor]:
    centred = x - x.mean(0)
    penalty = strength * x.square().sum(1).mean() * torch.eye(x.shape[1])
    weight = torch.linalg.solve(centred.T @ centred + penalty, centred.T @ (y - y.mean(0)))
    return weight, y.mean(0) - x.mean(0) @ weight


def fit_ode(
    starts: Tensor,
    targets: Tensor,
    *,
    controller: str | None = None,
    method: str = "euler",
    latent: int = 384,
    epochs: int = 30,
    seed: int = 0,
) -> OdeResult:
    """Fit dynamics from `starts` [n, d] to `targets`: end points [n, d], or paths [n, points, d].

    A fifth of the rows is validation and takes no part in any choice. The ridge's strength and the ODE's best
    epoch are chosen on a tenth.
    """
    targets = targets[:, None] if targets.ndim == 2 else targets
    if len(starts) < MIN_ODE_PAIRS or targets.shape[::2] != starts.shape:
        raise InputError(
            f"Need at least {MIN_ODE_PAIRS} starts [n, d] with targets [n, d] or [n, points, d], "
            f"got {list(starts.shape)} and {list(targets.shape)}."
        )
    count, points, size = targets.shape
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        validation, tuning, training = torch.randperm(count).tensor_split([count // 5, count * 3 // 10])
        flat = targets.flatten(1)
        weight, bias = min(
            (_ridge(starts[training], flat[training], strength) for strength in _RIDGES),
            key=lambda fitted: float(mse_loss(starts[tuning] @ fitted[0] + fitted[1], flat[tuning])),
        )
        model = NeuralODE(size, min(latent, size), controller=controller, method=method)
        _start_from_ridge(
            model, starts[training], weight.view(size, points, size).mean(1), targets[training].mean((0, 1))
        )

        def loss(rows: Tensor) -> Tensor:
            return mse_loss(model(starts[rows], points), targets[rows])

        dynamics = [*model.field.parameters(), *model.aim.parameters()]
        optimiser = torch.optim.AdamW(
            [
                {"params": dynamics, "lr": 1e-3, "weight_decay": 0.5},
                {"params": model.decode.parameters(), "lr": 1e-5},
            ]
        )
        history, best, kept = [], torch.inf, model.state_dict()
        for _ in tqdm(range(epochs), desc="ODE", leave=False, disable=None):
            with torch.enable_grad():
                for rows in training[torch.randperm(len(training))].split(128):
                    model.zero_grad()
                    (loss(rows) / targets[rows].var()).backward()
                    optimiser.step()
            with torch.no_grad():
                history.append({"training": float(loss(training)), "validation": float(loss(validation))})
                if (tuned := float(loss(tuning))) < best:
                    best, kept = tuned, copy.deepcopy(model.state_dict())
    model.load_state_dict(kept)

    predictors = {
        "ode": lambda rows: model(starts[rows], points).flatten(1),
        "ridge": lambda rows: starts[rows] @ weight + bias,
        "mean": lambda rows: flat[training].mean(0).expand(len(rows), -1),
    }
    splits = {"training": training, "validation": validation}
    with torch.no_grad():
        losses = {
            name: {split: float(mse_loss(predict(rows), flat[rows])) for split, rows in splits.items()}
            for name, predict in predictors.items()
        }
    return OdeResult(model, losses, history, validation)


@torch.no_grad()
def _start_from_ridge(model: NeuralODE, starts: Tensor, weight: Tensor, target_mean: Tensor) -> None:
    """Set the linear maps to the ridge's leading directions, so the dynamics learn only what it misses."""
    predicted = (starts - starts.mean(0)) @ weight
    directions = torch.linalg.eigh(predicted.T @ predicted).eigenvectors[:, -model.encode.out_features :]
    scale = (predicted @ directions).std().clamp(min=1e-8)
    model.encode.weight.copy_((weight @ directions).T / scale)
    model.encode.bias.copy_(-model.encode.weight @ starts.mean(0))
    model.decode.weight.copy_(directions * scale)
    model.decode.bias.copy_(target_mean)
