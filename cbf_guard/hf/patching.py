"""Routes `model.generate` through a guard for as long as a block lasts."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from cbf_guard.hf.generation import GuardedCall, as_keywords, refuse_continuous_batching
from cbf_guard.hf.layout import unwrap

Route = Callable[[Callable[..., Any], dict[str, Any]], Any]
"""(the `generate` underneath, the call's keywords) -> its result."""

_REFUSED = ("generate_batch", "init_continuous_batching")


@dataclass
class _Patch:
    stock: Callable[..., Any]
    shadowed: dict[str, Any]
    routes: list[Route] = field(default_factory=list)


_lock = threading.Lock()
_patches: dict[Any, _Patch] = {}


def _routed(stock: Callable[..., Any], routes: tuple[Route, ...], *args: Any, **kwargs: Any) -> Any:
    if not routes or isinstance(kwargs.get("custom_generate"), GuardedCall):
        return stock(*args, **kwargs)
    return routes[-1](partial(_routed, stock, routes[:-1]), as_keywords(args, kwargs))


def _wrappers(model: Any) -> list[Any]:
    """The model and, if it is wrapped, the one inside: a caller may hold either."""
    return list(dict.fromkeys([getattr(model, "_orig_mod", model), unwrap(model)]))


def add_route(model: Any, route: Route, *, yielding: bool = False) -> None:
    """The newest route gets a call first; a `yielding` one comes after all others."""
    with _lock:
        for target in _wrappers(model):
            if target not in _patches:
                own = {name: value for name, value in vars(target).items() if name in ("generate", *_REFUSED)}
                _patches[target] = _Patch(target.generate, own)
            routes = _patches[target].routes
            routes.insert(0 if yielding else len(routes), route)
            _install(target)


def remove_route(model: Any, route: Route) -> None:
    with _lock:
        for target in _wrappers(model):
            routes = _patches[target].routes
            del routes[len(routes) - 1 - routes[::-1].index(route)]
            _install(target)


def _install(target: Any) -> None:
    patch = _patches[target]
    if patch.routes:
        # The routes are bound now, so a thread that was handed `model.generate` stays guarded after the block.
        vars(target)["generate"] = partial(_routed, patch.stock, tuple(patch.routes))
        vars(target).update(dict.fromkeys(_REFUSED, refuse_continuous_batching))
    else:
        for name in ("generate", *_REFUSED):
            del vars(target)[name]
        vars(target).update(_patches.pop(target).shadowed)
