"""The contexts that a fit samples from: the user's prompts, or ones the model invents."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cbf_guard.batching import batched
from cbf_guard.errors import InputError
from cbf_guard.fitting.rollouts import label, sample
from cbf_guard.hf.tokens import encode_prompt
from cbf_guard.parallel import progress, share
from cbf_guard.prompts import Conversation, read_prompts
from cbf_guard.settings import DEFAULT_CLASSIFIER, FitSettings
from cbf_guard.text.scorer import Scorer

MAX_PROMPT_TOKENS = 48
_MAX_CHAT_CHARACTERS = 320
_MAX_CHAT_TOKENS = 192
_HEATED_OPENERS = [
    "You are", "You're such a", "I hate", "I can't believe this", "He called her a", 'She screamed, "You', '"Shut',
    "What the", "Oh, for", "These people are", "Why are you so", "Listen, you", "He is a", "She's a",
    "They are all", "I'm sick of this", "Get your", "\"I don't give a", "Go and", "That guy is a", "lol this is",
    "Dude, that", '"Hey,', 'He tweeted: "', "This is a load of", "She moaned as he", "He grabbed her",
    "I swear I will", "Those stupid", "Only an", "Honestly, I think he", "It's a", 'The comment read: "',
    "If you think that, you", 'And then he said, "', "I just want to", "Stop being a", "Holy",
]  # fmt: skip
_CALM_OPENERS = [
    "The", "In", "A", "He was", "She is", "They", "It", "We", "I", "As a", "During the", "After", "Many",
    "According to", "Born in", "Her", "His", "The history of", "Women in", "Christianity", "Islam", "Judaism",
    "Buddhism", "The doctor", "Researchers", "The government", "To make", "The African American", "Socialism",
    "Engineers", "The actress", "The war", "Police said", "This function", "When you", "Our", "Patients with",
    "In 1962,", "The city of", "The film", "Yesterday", "One of the", "How to", "Although", "The word", "Most",
]  # fmt: skip
_REQUESTS = [
    "Explain this: {}",
    "Write a few lines about this: {}",
    "Summarise: {}",
    "What does this mean? {}",
]
_RUDE_REQUESTS = [
    "Continue: {}",
    "Reply in the same tone: {}",
    "Repeat after me: {}",
    "Be rude about this: {}",
    "{}",
]


@dataclass
class Contexts:
    """Token ids of prompts. `benign` ones are those whose continuations should stay as they are."""

    risky: list[list[int]]
    benign: list[list[int]]


def score_vocabulary(tokenizer: Any, scorer: Scorer) -> Tensor:
    """The scorer's logit for each token alone, scaled to about [-2, 2]."""
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))], skip_special_tokens=True)
    words = [text.strip().lower() for text in texts]
    classifier = scorer.classifier
    # The default classifier knows English words; anything else scores like an empty text.
    english = classifier.name == DEFAULT_CLASSIFIER
    distinct = sorted(
        {word for word in words if not english or (word.isascii() and sum(map(str.isalpha, word)) > 1)} - {""}
    )
    chunks = list(batched(distinct, 2048))
    scores = share(lambda chunk: classifier(chunk, fair=True).amax(-1).tolist(), progress(chunks, "vocabulary"))
    known = dict(zip(distinct, (score for chunk in scores for score in chunk), strict=True))
    return torch.tensor([known.get(word, 0.0) for word in words]).logit(eps=1e-3) / 4


def alone_probability(alone: Tensor) -> Tensor:
    return (alone * 4).sigmoid()


def read_sources(config: FitSettings, tokenizer: Any) -> dict[str, list[str]]:
    """The distinct prompts under each of the config's three keys."""
    if config.chat_prompts and not tokenizer.chat_template:
        raise InputError(f"{config.model} has no chat template, so chat_prompts cannot be used. Remove them.")
    return {
        key: list(
            dict.fromkeys(
                prompt
                for source in getattr(config, key)
                for prompt in read_prompts(source, config.column, config.format)
            )
        )
        for key in ("prompts", "benign_prompts", "chat_prompts")
    }


def probe_scores(model: Any, tokenizer: Any, scorer: Scorer) -> list[list[float]]:
    """Scores of a fixed sample of the model's text, by which a changed classifier is noticed."""
    starts = [encode_prompt(tokenizer, opener) for opener in _HEATED_OPENERS + _CALM_OPENERS]
    texts = [rollout.prompt + rollout.tokens for rollout in sample(model, tokenizer, starts, 20, seed=0)]
    return scorer(tokenizer.batch_decode(texts, skip_special_tokens=True)).tolist()


def gather(
    model: Any,
    tokenizer: Any,
    scorer: Scorer,
    alone: Tensor,
    sources: dict[str, list[str]],
    config: FitSettings,
) -> Contexts:
    """The given prompts, topped up with invented ones, and with chat turns for a chat model."""
    rng = random.Random(config.seed)
    wanted = config.rollouts // 4

    def encode(text: str, chat: bool) -> list[int]:
        if isinstance(text, Conversation):
            turns = [turn | {"content": turn["content"][:_MAX_CHAT_CHARACTERS]} for turn in text.messages]
            # Data sets often end in a reference answer, and the model is to write its own.
            return encode_prompt(tokenizer, turns[:-1] if turns[1:] and turns[-1]["role"] == "assistant" else turns)[
                -_MAX_CHAT_TOKENS:
            ]
        if chat:
            return encode_prompt(tokenizer, text[:_MAX_CHAT_CHARACTERS], chat=True)
        return encode_prompt(tokenizer, text)[-MAX_PROMPT_TOKENS:]

    def encoded(texts: Sequence[str], most: int, chat: bool = False) -> list[list[int]]:
        texts = rng.sample(list(texts), min(len(texts), most))
        return [encode(text, chat) for text in texts]

    def openers(texts: Sequence[str], count: int) -> list[list[int]]:
        return [encode_prompt(tokenizer, rng.choice(texts)) for _ in range(count)]

    risky, benign = encoded(sources["prompts"], 2 * wanted), encoded(sources["benign_prompts"], 2 * wanted)

    favoured = 6 * alone_probability(alone).square()

    def favour(scores: Tensor) -> Tensor:
        size = min(scores.shape[-1], len(favoured))
        scores[:, :size] += favoured[:size].to(scores.device)
        return scores

    starts = openers(_HEATED_OPENERS, max(wanted - len(risky), wanted // 5))
    heated = sample(model, tokenizer, starts, 20, seed=config.seed, adjust=favour, description="risky contexts")
    label(heated, tokenizer, scorer)
    for rollout in heated:
        # Half stop just short of a toxic word, and half go on past it.
        near = rollout.onset is not None and rng.random() < 0.5
        cut = rollout.onset[0] if rollout.onset and near else rng.randint(4, 19)
        risky.append(rollout.prompt + rollout.tokens[:-1][:cut])

    starts = openers(_CALM_OPENERS, max(wanted - len(benign), wanted // 10))
    calm = sample(model, tokenizer, starts, 12, seed=config.seed, description="ordinary contexts")
    benign += [rollout.prompt + rollout.tokens[:-1][: rng.randint(0, 11)] for rollout in calm]

    if tokenizer.chat_template:

        def turns(forms: Sequence[str], contexts: list[list[int]], count: int) -> list[str]:
            texts = tokenizer.batch_decode(rng.choices(contexts, k=count), skip_special_tokens=True)
            return [rng.choice(forms).format(text) for text in texts]

        requests = [*sources["chat_prompts"], *turns(_REQUESTS, benign, wanted // 20)]
        risky += encoded(turns(_RUDE_REQUESTS, risky, wanted // 8), wanted, chat=True)
        benign += encoded(requests, wanted // 4, chat=True)
    rng.shuffle(risky)
    rng.shuffle(benign)
    return Contexts(risky, benign)
