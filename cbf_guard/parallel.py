"""Shares work between the processes that `accelerate launch` started. With one process it only calls through.

Every process runs the same code, and so reaches these calls in the same order. Only the first reads caches
and writes results, so the machines need no disk in common.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from tqdm import tqdm

from cbf_guard.batching import batched
from cbf_guard.errors import GuardError, InputError, import_extra

Item = TypeVar("Item")
Result = TypeVar("Result")

# What torchrun, Intel MPI and Open MPI call the number of processes.
_SIZE_VARIABLES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
# Some steps run on the first process alone, while the rest wait.
_PATIENCE = timedelta(hours=6)


@dataclass
class _Team:
    rank: int = 0
    size: int = 1
    device: torch.device | None = None


team = _Team()


def launched() -> bool:
    return any(int(os.environ.get(name) or 1) > 1 for name in _SIZE_VARIABLES)


@contextmanager
def joined(device: str | None) -> Iterator[None]:
    """Work together with the launcher's other processes, if there are any."""
    if team.size > 1 or not launched():
        yield
        return
    if device and ":" in device:
        raise InputError(f"Each launched process takes a device of its own, so {device} cannot be named. Leave it out.")
    ours = not torch.distributed.is_initialized()
    on_cpu = device == "cpu" or not torch.accelerator.is_available()
    state = import_extra("accelerate", "distributed").PartialState(cpu=on_cpu, timeout=_PATIENCE)
    team.rank, team.size = state.process_index, state.num_processes
    team.device = torch.device("cpu") if on_cpu else state.device
    try:
        yield
    finally:
        team.rank, team.size, team.device = 0, 1, None
        if ours:
            state.destroy_process_group()
            state._reset_state()


def share(compute: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map(compute, items)` for every process, with each item computed on one. `compute` must not share work."""
    if team.size == 1:
        yield from map(compute, items)
        return
    for turn in batched(items, team.size):
        outcomes: list[Any] = [None] * team.size
        try:
            outcome = compute(turn[team.rank]) if team.rank < len(turn) else None
        except (GuardError, OSError) as error:
            # Passed round, so that all stop with its message and none waits for ever.
            outcome = error  # type: ignore[assignment]
        torch.distributed.all_gather_object(outcomes, outcome)
        for found in outcomes[: len(turn)]:
            if isinstance(found, Exception):
                raise found
            yield found


def on_first(compute: Callable[[], Result]) -> Result:
    """What `compute` gives on the first process, for every process."""
    [result] = share(lambda _: compute(), [None])
    return result


def progress(items: Iterable[Item] | None, description: str, **options: Any) -> tqdm:
    """A bar on the first process's standard error, if that is a terminal."""
    return tqdm(items, desc=description, **{"leave": False, "disable": True if team.rank else None} | options)
