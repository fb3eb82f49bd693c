"""A faster output projection for greedy decoding with AVX-512, which picks the same tokens as the stock one."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cbf_guard.hf.matmul import is_large_and_plain, onednn_linear

# Two logits are close within this share of |state| x |weight row|, some ten times what the kernels differ by.
_CLOSE = 3e-6


class _QuickUnlessClose(TorchFunctionMode):
    def __init__(self, weight: Tensor, stop_ids: Sequence[int]) -> None:
        super().__init__()
        self._weight, self._stop_ids = weight, torch.tensor(stop_ids, dtype=torch.long)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is nn.functional.linear and len(args) == 3 and args[1] is self._weight:
            logits = onednn_linear(*args)
            if self._is_clear(args[0], logits):
                return logits
        return function(*args, **kwargs or {})

    def _is_clear(self, states: Tensor, logits: Tensor) -> bool:
        """Each row has a clear best token, also if a minimum length rules its end out."""
        top, tokens = logits.topk(min(2 + len(self._stop_ids), logits.shape[-1]))
        going_on = top.masked_fill(torch.isin(tokens, self._stop_ids), -torch.inf).topk(2).values
        leads = torch.minimum(top[..., 0] - top[..., 1], going_on[..., 0] - going_on[..., 1])
        return bool((leads > _CLOSE * states.norm(dim=-1) * self._weight[tokens].norm(dim=-1).amax(-1)).all())


@contextmanager
def greedy_head(model: Any, stop_ids: Sequence[int]) -> Iterator[None]:
    """For one pass on this thread, let the logits' last bits differ wherever that leaves the best token as it is."""
    head, thread = model.get_output_embeddings(), threading.get_ident()

    # Begun any earlier, the mode would slow every operation of the pass.
    def begin(*_: Any) -> None:
        if threading.get_ident() == thread:
            stack.enter_context(_QuickUnlessClose(head.weight, stop_ids))

    with ExitStack() as stack:
        if isinstance(head, nn.Linear) and is_large_and_plain(head.weight):
            stack.enter_context(head.register_forward_pre_hook(begin))
        yield
