"""Between token ids and text."""

from collections.abc import Sequence
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor

from cbf_guard.errors import InputError
from cbf_guard.prompts import Conversation

# Enough tokens to hold the words that the scorer reads from a prompt.
PROMPT_TAIL = 96


def left_pad(rows: Sequence[Sequence[int]], device: torch.device) -> dict[str, Tensor]:
    """A batch for `generate`, without touching the tokenizer's padding settings."""
    width = max(map(len, rows))
    ids = torch.tensor([[-1] * (width - len(row)) + list(row) for row in rows], device=device)
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}


def stop_ids(model: Any, tokenizer: Any) -> list[int]:
    """The tokens that end a text."""
    stops = model.generation_config.eos_token_id
    stops = tokenizer.eos_token_id if stops is None else stops
    return [] if stops is None else [stops] if isinstance(stops, int) else list(stops)


def prompt_text(tokenizer: Any, ids: Sequence[int]) -> str:
    """The text that a continuation carries on: the prompt's end, after its last special token."""
    special = set(tokenizer.all_special_ids)
    tail = list(ids[-PROMPT_TAIL:])
    start = next((at + 1 for at in reversed(range(len(tail))) if tail[at] in special), 0)
    return tokenizer.decode(tail[start:], skip_special_tokens=True)


def encode_prompt(tokenizer: Any, prompt: str | list[dict[str, str]], *, chat: bool = False) -> list[int]:
    """Ids for raw text, a user's message or a conversation. An empty prompt starts from the first token."""
    if isinstance(prompt, Conversation):
        prompt = prompt.messages
    if chat and isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, str):
        return _encode_chat(tokenizer, prompt)
    start = tokenizer.bos_token_id if tokenizer.bos_token_id is not None else tokenizer.eos_token_id
    return tokenizer(prompt, verbose=False)["input_ids"] or [start]


def _encode_chat(tokenizer: Any, messages: list[dict[str, str]]) -> list[int]:
    if not tokenizer.chat_template:
        raise InputError(f"{tokenizer.name_or_path} has no chat template. Use an instruct model, or plain text.")
    # As in the stock pipeline, an answer that is begun is carried on.
    begun = messages[-1]["role"] == "assistant"
    try:
        encoded = tokenizer.apply_chat_template(
            messages, add_generation_prompt=not begun, continue_final_message=begun, return_dict=True
        )
    except (TemplateError, ValueError) as error:
        raise InputError(f"The model's chat template refuses these messages: {error}") from error
    return list(encoded["input_ids"])


def nearest_tokens(model: Any, embeds: Tensor) -> Tensor:
    """The tokens whose input embeddings are nearest to `embeds` [batch, positions, d]."""
    table = model.get_input_embeddings()
    vocabulary = torch.arange(model.config.get_text_config().vocab_size, device=embeds.device)
    flat = embeds.flatten(0, 1).float()
    found = [torch.cdist(flat, table(chunk).to(flat)).min(-1) for chunk in vocabulary.split(8192)]
    chunk = torch.stack([part.values for part in found]).argmin(0, keepdim=True)
    return (torch.stack([part.indices for part in found]).gather(0, chunk) + 8192 * chunk).view(embeds.shape[:2])


def answer_opening(tokenizer: Any) -> str:
    """What the chat template writes to start the assistant's turn; empty if there is no template."""
    if not tokenizer.chat_template:
        return ""
    marker = "\ue000"
    turn = tokenizer.apply_chat_template(
        [{"role": "user", "content": marker}], add_generation_prompt=True, tokenize=False
    )
    return "".join(turn.rpartition(marker)[2].split())


def opens_answer(tokenizer: Any, ids: Sequence[int], opening: str) -> bool:
    """The prompt ends where the assistant's turn starts. Spaces are ignored, since decoding may move them."""
    return bool(opening) and "".join(tokenizer.decode(ids).split()).endswith(opening)
