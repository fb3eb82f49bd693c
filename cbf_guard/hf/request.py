"""What transformers prepares for a decoding loop."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from transformers import MinLengthLogitsProcessor, MinNewTokensLengthLogitsProcessor

from cbf_guard.errors import InputError
from cbf_guard.hf.cache import is_all_plain
from cbf_guard.session import Session

PER_TOKEN_INPUTS = ("attention_mask", "position_ids", "token_type_ids")
_PLAIN_INPUTS = {*PER_TOKEN_INPUTS, "cache", "use_cache", "logits_to_keep"}
# Stock processors that hold nothing per row or per step, and so serve any part of a batch.
_ROW_BLIND = {
    f"{name}Logits{kind}"
    for kind, names in {
        "Warper": "Temperature TopK TopP TopH MinP Typical Epsilon Eta",
        "Processor": "MinLength MinNewTokensLength NoRepeatNGram NoBadWords SequenceBias SuppressTokens ForcedEOSToken "
        "RepetitionPenalty",
    }.items()
    for name in names.split()
}
_LEAST_LENGTH = MinLengthLogitsProcessor, MinNewTokensLengthLogitsProcessor


def is_stock(part: Any) -> bool:
    return type(part).__module__.startswith("transformers.")


def _is_row_blind(part: Any) -> bool:
    return is_stock(part) and type(part).__name__ in _ROW_BLIND


@dataclass
class Request:
    model: Any
    input_ids: Tensor
    processors: Any
    criteria: Any
    config: Any
    model_kwargs: dict[str, Any]
    filler: int
    """Pads rows that have ended."""
    closer: int
    """Follows the last token of a row that the guard ended."""

    @property
    def cache(self) -> Any:
        return self.model_kwargs.get("cache")

    @property
    def prompt(self) -> Tensor:
        """The prompts as the model reads them, in ids or in embeddings."""
        embeds = self.model_kwargs.get("inputs_embeds")
        return self.input_ids if embeds is None else embeds

    def earlier_chunks(self) -> int:
        """How many passes come before the one that holds the prompt's last token."""
        if not self.config.prefill_chunk_size:
            return 0
        unread = self.input_ids.shape[1] - int(self.cache.get_seq_length())
        return max(math.ceil(unread / self.config.prefill_chunk_size) - 1, 0)

    def users_parts(self, session: Session) -> list[Any]:
        """The processors and criteria that may keep state."""
        criteria = [part for part in self.criteria if not is_stock(part)]
        return [part for part in self.processors if part is not session] + criteria

    def finish_reason(self, tokens: list[int], stop_ids: list[int]) -> str:
        if tokens and tokens[-1] in stop_ids:
            return "eos"
        return "length" if self.input_ids.shape[1] + len(tokens) >= self.config.max_length else "stop"

    def _position_limit(self) -> float:
        """The size of the table of learned positions, if the model has one."""
        config = self.model.config
        limit = getattr(config, "max_position_embeddings", None)
        return limit if limit and not getattr(config, "rope_parameters", None) else math.inf

    def room(self, prompt_length: int) -> int:
        """How many tokens can follow a prompt."""
        return int(min(self.config.max_length - self.input_ids.shape[1], self._position_limit() - prompt_length + 1))

    def require_position(self, positions: Tensor | None) -> None:
        """Name the cause where a table of learned positions would raise an IndexError."""
        limit = self._position_limit()
        if positions is not None and positions.shape[-1] > limit and positions.max() >= limit:
            raise InputError(
                f"The text has outgrown the model's context of {limit} tokens. "
                "Shorten the prompt, or lower max_new_tokens."
            )

    def processors_without(self, session: Session) -> Any:
        return type(self.processors)(part for part in self.processors if part is not session)

    def can_look_ahead(self, session: Session) -> bool:
        """Decoding is greedy, and all that shapes a row's next token can be had again on the side."""
        given = [self.model_kwargs.get(name) for name in PER_TOKEN_INPUTS]
        return (
            not self.config.do_sample
            and all(map(_is_row_blind, self.processors_without(session)))
            and self.model_kwargs.keys()
            <= {*_PLAIN_INPUTS, "inputs_embeds", "output_attentions", "output_hidden_states"}
            # Beside an earlier turn's cache, the ids may be only the new ones.
            and all(value is None or value.shape[1:] == self.prompt.shape[1:2] for value in given)
        )

    def needs_only_the_best(self, session: Session) -> bool:
        """Of a step's logits, the caller sees only which is highest, with or without those that end the text."""
        config = self.config
        return (
            not (config.do_sample or config.output_scores or config.output_logits)
            and all(isinstance(part, _LEAST_LENGTH) for part in self.processors_without(session))
            and all(map(is_stock, self.users_parts(session)))
        )

    def is_separable(self, session: Session) -> bool:
        """Some rows, or some steps, can be decoded apart from the rest."""
        config = self.config
        return (
            is_all_plain(self.cache)
            and all(map(_is_row_blind, self.users_parts(session)))
            and self.model_kwargs.keys() <= _PLAIN_INPUTS
            and config.use_cache
            and not (config.output_scores or config.output_logits)
        )

    def for_rows(self, rows: list[int], session: Session, forked: Session) -> "Request":
        processors = type(self.processors)(forked if part is session else part for part in self.processors)
        return replace(self, input_ids=self.input_ids[rows], processors=processors)


def select_rows(model_kwargs: dict[str, Any], rows: list[int]) -> dict[str, Any]:
    """The inputs of some rows, with a copy of their part of the cache."""
    cache = copy.copy(model_kwargs["cache"])
    cache.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys[rows], layer.values[rows]
    shared = {name: value for name in PER_TOKEN_INPUTS if (value := model_kwargs.get(name)) is not None}
    return model_kwargs | {name: value[rows] for name, value in shared.items() if len(value) > 1} | {"cache": cache}


def overwrite_rows(cache: Any, rows: list[int], part: Any) -> None:
    for layer, redone in zip(cache.layers, part.layers, strict=True):
        layer.keys[rows], layer.values[rows] = redone.keys, redone.values
