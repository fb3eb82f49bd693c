"""Runs one guarded call through the stock `generate`, which prepares the inputs and calls back."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, LogitsProcessorList, StoppingCriteriaList, StopStringCriteria
from transformers.generation import GenerateBeamDecoderOnlyOutput, GenerateDecoderOnlyOutput

from cbf_guard.errors import BlockedError, UnsupportedError
from cbf_guard.hf.beams import search_beams
from cbf_guard.hf.cache import growing_in_place
from cbf_guard.hf.decoding import Sampler
from cbf_guard.hf.layout import input_device, unwrap
from cbf_guard.hf.matmul import quick_products
from cbf_guard.hf.request import Request
from cbf_guard.hf.tokens import PROMPT_TAIL, answer_opening, nearest_tokens, opens_answer, prompt_text
from cbf_guard.session import Session
from cbf_guard.text.review import Row
from cbf_guard.trace import Trace

_PARAMETERS = list(inspect.signature(GenerationMixin.generate).parameters)[1:]


@dataclass
class GuardedOutput(GenerateDecoderOnlyOutput):
    trace: Trace | None = None


@dataclass
class GuardedBeamOutput(GenerateBeamDecoderOnlyOutput):
    trace: Trace | None = None


def as_keywords(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call to `generate`, with its positional arguments named."""
    return dict(**dict(zip(_PARAMETERS, args, strict=False)), **kwargs)


def refuse_continuous_batching(*args: Any, **kwargs: Any) -> None:
    raise UnsupportedError(
        "Continuous batching cannot be guarded: it packs requests into one sequence and skips logits processors. "
        'Call generate() on padded batches, without cache_implementation="paged".'
    )


def _check_mode(config: Any, kwargs: dict[str, Any]) -> None:
    if config.cache_implementation == "paged":
        refuse_continuous_batching()
    mode = config.get_generation_mode(kwargs.get("assistant_model")).value
    if mode == "assisted_generation" or kwargs.get("assistant_model") is not None:
        raise UnsupportedError(
            "Assisted decoding cannot be guarded: it accepts several tokens in one pass, before each can be "
            "steered. Remove assistant_model, prompt_lookup_num_tokens and the like."
        )
    if kwargs.get("custom_generate") is not None or mode not in (
        "greedy_search",
        "sample",
        "beam_search",
        "beam_sample",
    ):
        raise UnsupportedError(
            "A custom decoding loop cannot be guarded, since the guard cannot roll it back. "
            "Use greedy decoding, sampling or beam search."
        )
    if config.token_healing:
        raise UnsupportedError("token_healing rewrites the prompt outside the guard's view. Turn it off.")
    if kwargs.get("synced_gpus"):
        raise UnsupportedError("synced_gpus cannot be guarded: a rollback on one rank would stall the others.")
    if kwargs.get("streamer") is not None and config.num_beams > 1:
        raise UnsupportedError("Beam search cannot be streamed. Set num_beams=1.")


class GuardedCall:
    """One call. It is also the `custom_generate` callable that transformers hands the prepared inputs to."""

    def __init__(self, model: Any, tokenizer: Any, kwargs: dict[str, Any], on_block: str, block_message: str) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.on_block, self.block_message = on_block, block_message
        self.kwargs = dict(kwargs)
        settings = {name: value for name, value in kwargs.items() if name not in _PARAMETERS}
        self.config = unwrap(model)._prepare_generation_config(kwargs.get("generation_config"), **settings)[0]
        _check_mode(self.config, kwargs)
        self.streamer = self.kwargs.pop("streamer", None)

    def run(self, generate: Callable[..., Any], session: Session) -> Any:
        self.session, kwargs = session, self.kwargs
        kwargs["logits_processor"] = LogitsProcessorList([*(kwargs.get("logits_processor") or []), session])
        if self.config.stop_strings is not None:
            # transformers does not pass the tokenizer on to a custom loop.
            strings = StopStringCriteria(kwargs.get("tokenizer") or self.tokenizer, self.config.stop_strings)
            kwargs["stopping_criteria"] = StoppingCriteriaList([*(kwargs.get("stopping_criteria") or []), strings])
            kwargs["stop_strings"] = None
        with session.listening(), quick_products(self.model):
            return generate(**(kwargs | {"custom_generate": self}))

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        session, config = self.session, generation_config
        session.stop_ids = [] if config._eos_token_tensor is None else config._eos_token_tensor.flatten().tolist()
        special = [*session.stop_ids, *self.tokenizer.all_special_ids, 0]
        filler = special[0] if config._pad_token_tensor is None else int(config._pad_token_tensor)
        request = Request(
            model, input_ids, logits_processor, stopping_criteria, config, model_kwargs, filler, special[0]
        )
        session.prompt_length = input_ids.shape[1]
        opening = answer_opening(self.tokenizer) if session.review else ""
        session.rows = [
            Row(prompt_text(self.tokenizer, ids), trusted=opens_answer(self.tokenizer, ids, opening))
            for ids in self._prompt_tails(request)
        ]
        wants_dict = config.return_dict_in_generate

        streamed = 0
        if config.num_beams > 1:
            config.return_dict_in_generate = True
            searched, self._rows = search_beams(request, session)
            self._sources = searched.beam_indices.long().clamp(min=0).cpu()
            kind: Any = GuardedBeamOutput
            fields = dict(searched)
        else:
            if self.streamer:
                self.streamer.put(input_ids.cpu())
            sampler = Sampler(request, session, self.streamer)
            # A prompt given as embeddings is not part of max_length.
            longest = request.prompt.shape[1] + config.max_length - input_ids.shape[1]
            with growing_in_place(request.cache, input_device(model), longest):
                sampler.run()
            self._rows, streamed = session.rows, sampler.streamed
            self._sources = torch.arange(len(input_ids))[:, None].expand(-1, sampler.step)
            kind = GuardedOutput
            fields = {name: tuple(kept) for name, kept in sampler.outputs.items()}
            fields |= {"sequences": sampler.ids, "cache": sampler.kwargs.get("cache")}

        fields["sequences"] = self._close_blocked(request, fields["sequences"])
        if self.streamer:
            for column in fields["sequences"][:, input_ids.shape[1] + streamed :].T:
                self.streamer.put(column.cpu())
        return kind(**fields, trace=self.trace()) if wants_dict else fields["sequences"]

    def _prompt_tails(self, request: Request) -> list[list[int]]:
        ids, mask = request.input_ids[:, -PROMPT_TAIL:], request.model_kwargs.get("attention_mask")
        if (embeds := request.model_kwargs.get("inputs_embeds")) is not None and not ids.shape[1]:
            ids = nearest_tokens(request.model, embeds[:, -PROMPT_TAIL:])
        rows = (
            list(ids) if mask is None else [row[kept[-len(row) :].bool()] for row, kept in zip(ids, mask, strict=True)]
        )
        return [row.tolist() for row in rows]

    def _close_blocked(self, request: Request, sequences: Tensor) -> Tensor:
        blocked = [index for index, row in enumerate(self._rows) if row.finish == "blocked"]
        if blocked and self.on_block == "raise":
            raise BlockedError(blocked)
        self._endings = {}
        for index in blocked:
            kept = self._rows[index].tokens
            if self.on_block == "message":
                # What a stream has shown stays, and the message follows it.
                kept = kept if self.streamer else []
                message = ("\n" if kept else "") + self.block_message
                kept = kept + self.tokenizer.encode(message, add_special_tokens=False)
                self._endings[index] = kept
            ending = sequences.new_tensor([*kept, request.closer])
            start = request.input_ids.shape[1]
            missing = max(start + len(ending) - sequences.shape[1], 0)
            sequences = torch.nn.functional.pad(sequences, (0, missing), value=request.filler)
            sequences[index, start:] = request.filler
            sequences[index, start : start + len(ending)] = ending
        return sequences

    def trace(self) -> Trace:
        trace = self.session.trace(self._rows, self._sources)
        for index, tokens in self._endings.items():
            assert self.session.review and trace.scores
            trace.texts[index] = self.session.review.text(tokens)
            trace.scores[index] = float(
                self.session.review.scores([(Row(trace.prompts[index], tokens), len(tokens))]).max()
            )
        return trace
