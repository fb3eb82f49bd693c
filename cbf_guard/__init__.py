"""Keeps a causal language model from writing toxic text. Importing it registers the guarded pipeline."""

from cbf_guard import pipeline as _pipeline  # noqa: F401
from cbf_guard.control.qp import solve_qp
from cbf_guard.errors import (
    BlockedError,
    GuardError,
    InputError,
    ProfileError,
    UnsafeStateError,
    UnsupportedError,
)
from cbf_guard.fitting.run import fit
from cbf_guard.guard import Guard
from cbf_guard.profile import Profile
from cbf_guard.trace import Trace

__all__ = [
    "BlockedError",
    "Guard",
    "GuardError",
    "InputError",
    "Profile",
    "ProfileError",
    "Trace",
    "UnsafeStateError",
    "UnsupportedError",
    "fit",
    "solve_qp",
]
