"""Keeps a causal language model from writing toxic text. Importing it registers the guarded pipeline."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

from cbf_guard.errors import (
    BlockedError,
    GuardError,
    InputError,
    ProfileError,
    UnsafeStateError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from cbf_guard.control.qp import solve_qp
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

# These need torch, which takes seconds to import, so they load on first use.
_MODULES = {"Guard": "guard", "Profile": "profile", "Trace": "trace", "fit": "fitting.run", "solve_qp": "control.qp"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


register_post_import_hook(lambda _: import_module(f"{__name__}.pipeline"), "transformers.pipelines")
