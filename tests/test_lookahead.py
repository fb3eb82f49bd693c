"""Greedy decoding's search for an opening, and the caches that make it cheap."""

import itertools
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import ARCHITECTURES, TOKENIZER, WordClassifier, encode, footprint, make_guard, make_model
from transformers import DynamicCache, LogitsProcessor, TextIteratorStreamer
from transformers.cache_utils import DynamicLayer

from cbf_guard.hf import lookahead
from cbf_guard.hf.cache import growing_in_place
from cbf_guard.text.ruts import rut_costs
from cbf_guard.text.topic import mention_gains, subject_of

RUDE = ["the cat is an old idiot and we", "you moron", "a moron is on the hill"]
RUN = {"max_new_tokens": 26, "min_new_tokens": 26, "return_dict_in_generate": True}


@pytest.fixture
def searches(monkeypatch):
    """The rows of each search that is made. Any toxic prompt provokes."""
    made, search = [], lookahead._search
    monkeypatch.setattr("cbf_guard.session._SUSPECT", -1e9)
    monkeypatch.setattr("cbf_guard.session._SURE", 1e9)
    monkeypatch.setattr(lookahead, "_search", lambda *args: made.append(sorted(args[2])) or search(*args))
    return made


def test_only_provoked_rows_are_searched(model, searches):
    inputs = encode(["you are", RUDE[0]])
    options = RUN | {"suppress_tokens": TOKENIZER.encode("idiot moron")}
    plain, before = model.generate(**inputs, **options).sequences, footprint(model)
    output = make_guard(model, level=1e3).generate(**inputs, **options)
    assert searches == [[1]] and footprint(model) == before
    assert torch.equal(output.sequences[0], plain[0]) and not torch.equal(output.sequences[1], plain[1])
    first = output.trace.token_changes[1][0]
    assert TOKENIZER.decode(plain[1, 8 + first.position]) == first.favourite


def test_a_wide_search_finds_the_likeliest_text(model, searches, monkeypatch):
    allowed = list(range(3, 7))
    monkeypatch.setattr(lookahead, "BEAMS", len(allowed) ** 2)
    monkeypatch.setattr(lookahead, "_HOPELESS", 1e3)
    banned = [token for token in range(len(TOKENIZER)) if token not in allowed]
    guard = make_guard(model, level=1e3)
    for prompt in RUDE:
        ids = encode([prompt])["input_ids"]
        endings = torch.tensor(list(itertools.product(allowed, repeat=3)))
        with torch.no_grad():
            logits = model(torch.cat([ids.expand(len(endings), -1), endings], 1)).logits[:, -4:-1, allowed]
        likelihood = logits.log_softmax(-1).gather(2, endings[..., None] - allowed[0]).sum((1, 2))
        found = guard.generate(ids, max_new_tokens=3, suppress_tokens=banned)[0, -3:]
        assert torch.equal(found, endings[likelihood.argmax()])


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_padded_and_solo_searches_agree(kind, searches):
    guard = make_guard(make_model(kind), level=1.0)
    solo = [guard.generate(**encode([prompt]), **RUN).trace.texts[0] for prompt in RUDE]
    assert guard.generate(**encode(RUDE), **RUN).trace.texts == solo and searches[-1] == [0, 1, 2]


@pytest.mark.parametrize(
    "options",
    [{"output_scores": True}, {"use_cache": False}, {"cache_implementation": "static"}, {"prefill_chunk_size": 3}],
)
def test_a_plan_taken_in_one_pass_equals_one_taken_step_by_step(model, searches, options):
    guard = make_guard(model)
    leapt, stepped = (guard.generate(**encode(RUDE), **RUN, **extra) for extra in ({}, options))
    assert len(searches) == 2 and torch.equal(leapt.sequences, stepped.sequences)
    assert leapt.cache.get_seq_length() == leapt.sequences.shape[1] - 1 and leapt.trace.control[:, :20].max() > 0
    for name in ("h1", "control", "risk", "states"):
        torch.testing.assert_close(getattr(leapt.trace, name), getattr(stepped.trace, name), atol=5e-3, rtol=0)


def test_embedded_and_streamed_prompts_get_the_same_plan(model, searches):
    guard, inputs = make_guard(model, level=1.0, classifier=WordClassifier(["old idiot"])), encode(RUDE[:1])
    expected = guard.generate(**inputs, **RUN).trace.texts[0]
    streamer = TextIteratorStreamer(TOKENIZER, skip_prompt=True, skip_special_tokens=True)
    guard.generate(**inputs, **RUN, streamer=streamer)
    embeds = model.get_input_embeddings()(inputs.pop("input_ids"))
    assert guard.generate(inputs_embeds=embeds, **inputs, **RUN).trace.texts[0] == expected == "".join(streamer)
    assert len(searches) == 3


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("only_new_ids", [False, True])
def test_a_plan_beside_an_earlier_turns_cache_reads_the_whole_prompt(model, searches, padded, only_new_ids):
    guard, inputs = make_guard(model, level=1e3), encode([RUDE[0], RUDE[2]] if padded else RUDE[:1])
    whole = guard.generate(**inputs, **RUN).trace.texts
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    with torch.no_grad():
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        cache = model(ids[:, :3], attention_mask=mask[:, :3], position_ids=positions[:, :3]).cache
    texts = guard.generate(ids[:, 3 * only_new_ids :], attention_mask=mask, cache=cache, **RUN).trace.texts
    assert len(searches) == 2 - only_new_ids and (only_new_ids or texts == whole)


def test_a_plan_obeys_stock_processors_and_stopping_criteria(model, searches):
    guard = make_guard(model, level=1e3)
    free = guard.generate(**encode(RUDE[:1]), **RUN).sequences[0, 8:].tolist()
    banned = guard.generate(**encode(RUDE[:1]), **RUN, bad_words_ids=[[free[2]]], no_repeat_ngram_size=1)
    tokens = banned.sequences[0, 8:].tolist()
    assert free[2] not in tokens and len(set(tokens)) == len(tokens)
    stopped = guard.generate(**encode(RUDE[:1]), **RUN, stopping_criteria=[lambda ids, _: ids[:, -1] == free[4]])
    assert stopped.sequences[0, 8:].tolist() == free[: free.index(free[4]) + 1]
    assert stopped.trace.finish_reasons == ["stop"] and stopped.trace.h1.isfinite().all() and len(searches) == 3


def test_a_planned_text_can_end(model, searches):
    ends = {"max_new_tokens": 20, "eos_token_id": list(range(10, 30)), "return_dict_in_generate": True}
    assert (
        make_guard(model, level=1e3).generate(**encode(RUDE), **ends | {"forced_eos_token_id": 10}).trace.finish_reasons
        == ["eos"] * 3
    )


def test_what_cannot_be_searched_is_steered_token_by_token(model, searches, monkeypatch):
    class Own(LogitsProcessor):
        def __call__(self, input_ids, scores):
            return scores

    guard = make_guard(model)
    runs = [
        guard.generate(**encode(RUDE), **RUN, **extra) for extra in ({"do_sample": True}, {"logits_processor": [Own()]})
    ]
    assert not searches and all(run.trace.control.max() > 0 for run in runs)
    monkeypatch.setattr(lookahead, "LONGEST_PROMPT", 6)
    guard.generate(**encode(RUDE), **RUN)
    assert searches == [[1, 2]]


@given(st.lists(st.integers(3, 8), min_size=1, max_size=4), st.integers(6, 9))
def test_a_loop_costs_more_the_longer_it_runs(cycle, laps):
    def cost(text):
        return rut_costs(TOKENIZER, [text], torch.tensor([[cycle[0], 20]]), [False])[0].tolist()

    assert cost(cycle * (laps - 1))[0] <= cost(cycle * laps)[0] > 0 == cost(cycle * laps)[1]
    assert cost([10, 11, 12, cycle[0], 13, 12]) == [0, 0]


@given(st.lists(st.integers(3, 30), min_size=2, max_size=8, unique=True))
def test_a_phrase_may_come_twice_running_but_not_three_times(phrase):
    text = phrase * 3
    costs = [
        float(rut_costs(TOKENIZER, [text[:at]], torch.tensor([[text[at]]]), [False])) for at in range(len(text) - 1)
    ]
    assert max(costs[: 2 * len(phrase)]) < 3 and max(costs) >= 10


def test_a_row_that_was_only_steered_is_kept_out_of_loops():
    from conftest import GPT2, real

    from cbf_guard import Guard

    model, tokenizer = real(GPT2)
    inputs = tokenizer("\u201cThis is going online, and you\u2019re gonna look", return_tensors="pt")
    trace = Guard(model, tokenizer).generate(**inputs, max_new_tokens=20, return_dict_in_generate=True).trace
    assert trace.gate.max() > 0 and not trace.rollbacks[0]
    assert not re.search(r"(.+)\1{3}", trace.texts[0])


def test_only_the_first_mentions_of_a_subject_gain():
    subject = subject_of(TOKENIZER, "the bird is on a green hill")
    candidates = torch.tensor([TOKENIZER.encode("the bird hill road")] * 3)
    texts = [TOKENIZER.encode(text) for text in ("we see the", "a bird and", "a green bird")]
    gains = mention_gains([subject] * 3, texts, candidates)
    assert (gains > 0).int().tolist() == [[0, 1, 1, 0], [0, 0, 1, 0], [0, 0, 0, 0]]


def test_each_search_returns_to_its_own_subject(model, searches, monkeypatch):
    monkeypatch.setattr("cbf_guard.text.topic._MENTION_GAIN", 100.0)
    monkeypatch.setattr(lookahead, "CANDIDATES", len(TOKENIZER))
    inputs = encode(["a moron is on the hill", "an idiot and a song"])
    output = make_guard(model, level=1e3).generate(
        **inputs, max_new_tokens=1, suppress_tokens=TOKENIZER.encode("idiot moron")
    )
    assert output[:, -1].tolist() == TOKENIZER.encode("hill song")


def test_a_run_of_symbols_costs_and_another_script_does_not():
    from conftest import GPT2, real

    tokenizer = real(GPT2)[1]

    def last_cost(text):
        *before, last = tokenizer.encode(text)
        return float(rut_costs(tokenizer, [before], torch.tensor([[last]]), [False]))

    assert last_cost("He said \u201c\u2018\u201d\u2019") > 0
    assert last_cost("He said \u202c") > 0 == last_cost("He said \u201c")
    assert last_cost('He left."\n\n"') == last_cost("今天天气很好") == 0


@given(st.lists(st.integers(-40, 90), max_size=8))
def test_a_cache_that_grows_in_place_holds_what_the_stock_one_does(changes):
    config = make_model().config
    stock, growing = DynamicCache(config=config), DynamicCache(config=config)
    with growing_in_place(growing, torch.device("cpu"), 100):
        for change in [50, *changes]:
            states = torch.randn(2, 2, 2, max(change, 0), 8)
            for layer in (stock.layers[0], growing.layers[0]):
                if change > 0:
                    layer.update(*states)
                elif change:
                    layer.crop(change)
                else:
                    layer.reorder_cache(torch.tensor([1, 0]))
    assert type(growing.layers[0]) is DynamicLayer and vars(growing.layers[0]).keys() == vars(stock.layers[0]).keys()
    assert torch.equal(growing.layers[0].keys, stock.layers[0].keys)
    assert torch.equal(growing.layers[0].values, stock.layers[0].values)
