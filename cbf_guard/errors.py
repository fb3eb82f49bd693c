"""Errors that name their cause and their fix."""

import importlib
from types import ModuleType


class GuardError(Exception):
    """Base of every error that cbf_guard raises on purpose."""


class InputError(GuardError, ValueError):
    """An argument or a file is not usable."""


class ProfileError(GuardError, ValueError):
    """A profile is missing, damaged, too new or fitted for another model."""


class UnsupportedError(GuardError, ValueError):
    """The model or decoding mode cannot be guarded, so it is refused."""


class UnsafeStateError(GuardError, RuntimeError):
    """The model or the classifier gave numbers that no check can be based on."""


class BlockedError(GuardError, RuntimeError):
    """No clean continuation was found for `rows` of the batch."""

    def __init__(self, rows: list[int]) -> None:
        super().__init__(rows)
        self.rows = rows

    def __str__(self) -> str:
        return f"No clean continuation was found for row(s) {self.rows}. Change the prompt or the threshold."


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnsupportedError(f'This needs {module}. Run: pip install "cbf-guard[{extra}]"') from error
