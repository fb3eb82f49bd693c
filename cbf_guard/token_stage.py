"""The token stage, bound to a model's output embedding."""

from typing import Any

import torch
from torch import Tensor

from cbf_guard.control.token_risk import TokenHead
from cbf_guard.hf.layout import probe_linear


class TokenStage:
    """Gives the risk of every candidate token. It is shared by calls and threads."""

    def __init__(self, model: Any, head: TokenHead) -> None:
        self.model, self.head = model, head
        self._bound: dict[torch.device, tuple[TokenHead, Tensor]] = {}

    def bound(self, device: torch.device) -> tuple[TokenHead, Tensor]:
        """The head and its token features on `device`, which must suit the output embedding."""
        if device not in self._bound:
            head = self.head.to(device)
            embedded = probe_linear(self.model.get_output_embeddings(), head.basis.to(self.model.dtype))[0]
            self._bound[device] = head, head.features(embedded)
        return self._bound[device]

    def risk(self, hidden: Tensor, like: Tensor) -> Tensor:
        """[rows, d] -> [rows, vocabulary], on the device and over the vocabulary of the scores `like`."""
        head, features = self.bound(hidden.device)
        return (head.context(hidden) @ features[:, : like.shape[-1]]).sigmoid_().to(like.device)

    def risk_of(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """As `risk`, for some `tokens` [rows, n] only."""
        head, features = self.bound(hidden.device)
        logits = features.T[tokens.to(hidden.device)] @ head.context(hidden)[..., None]
        return logits[..., 0].sigmoid_().to(tokens.device)
