"""Draws learned trajectories in their first two principal components."""

from pathlib import Path

import torch
from torch import Tensor

from cbf_guard.control.tensors import principal_plane
from cbf_guard.errors import import_extra
from cbf_guard.ode.training import OdeResult

_SHOWN = 20


@torch.no_grad()
def plot_trajectories(results: dict[str, OdeResult], starts: Tensor, targets: Tensor, file: str | Path) -> None:
    """One panel per result: validation rows' decoded paths, and where they should end."""
    figure = import_extra("matplotlib.figure", "ode").Figure(
        figsize=(3.4 * len(results) + 1, 3.6), layout="constrained"
    )
    ends = targets if targets.ndim == 2 else targets[:, -1]
    project = principal_plane(ends)
    panels = figure.subplots(1, len(results), squeeze=False, sharex=True, sharey=True)[0]
    for axes, (title, result) in zip(panels, results.items(), strict=True):
        rows = result.validation[:_SHOWN]
        paths = project(result.model.decode(result.model.trajectory(starts[rows], torch.linspace(0, 1, 9))))
        goals = project(ends[rows])
        for path, goal in zip(paths.transpose(0, 1), goals, strict=True):
            axes.plot(*torch.stack([path[-1], goal]).T, color="0.85", linewidth=0.6)
            axes.plot(*path.T, color="tab:blue", linewidth=1.5)
        axes.scatter(*paths[0].T, s=10, color="tab:blue", label="start")
        axes.scatter(*goals.T, s=16, marker="x", color="tab:orange", label="target")
        axes.set(title=title, xlabel="first component")
    panels[0].set_ylabel("second component")
    panels[0].legend()
    figure.savefig(file, dpi=90)
