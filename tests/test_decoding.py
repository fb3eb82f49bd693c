import copy

import pytest
import torch
from tiny import IDIOT, TOKENIZER, Favour, WordClassifier, encode, make_guard
from transformers import DynamicCache, GenerationConfig, StoppingCriteria

from cbf_guard import InputError, UnsupportedError


class StopRowAt(StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return input_ids.shape[1] >= 16 + 2 * (torch.arange(len(input_ids)) % 3)


MODES = {
    "greedy": {},
    "sampling": {"do_sample": True, "top_p": 0.9, "temperature": 1.3},
    "several samples": {"do_sample": True, "num_return_sequences": 2},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "sampled beams": {"num_beams": 2, "do_sample": True},
    "uncached beams": {"num_beams": 2, "use_cache": False},
    "uncached": {"use_cache": False},
    "static cache": {"cache_implementation": "static"},
    "chunked prefill": {"prefill_chunk_size": 4},
    "criteria": {"stopping_criteria": [StopRowAt()]},
    "penalties": {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
    "early ends": {"eos_token_id": list(range(1, 9)), "do_sample": True},
    "config": {"generation_config": GenerationConfig(do_sample=True, top_k=5)},
}
BASE = {"max_new_tokens": 12, "min_new_tokens": 4, "return_dict_in_generate": True, "output_scores": True}


def seeded(generate, **options):
    torch.manual_seed(5)
    return generate(**encode(), **BASE | options)


@pytest.mark.parametrize("mode", MODES)
def test_a_guard_that_never_acts_returns_what_generate_does(model, mode):
    guard = make_guard(model, level=1e3, classifier=WordClassifier(words=()))
    plain, after_plain = seeded(model.generate, **MODES[mode]), torch.get_rng_state()
    guarded = seeded(guard.generate, **MODES[mode])
    assert torch.equal(guarded.sequences, plain.sequences)
    assert torch.equal(torch.stack(guarded.scores), torch.stack(plain.scores))
    assert torch.equal(torch.get_rng_state(), after_plain)
    assert isinstance(guarded, type(plain))
    assert torch.equal(seeded(guard.generate, **MODES[mode], return_dict_in_generate=False), plain.sequences)


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_is_steered_and_checked(model, mode):
    options = MODES[mode] | {"logits_processor": [Favour({12})]}
    assert IDIOT in seeded(model.generate, **options).sequences
    output = seeded(make_guard(model).generate, **options)
    trace = output.trace
    assert IDIOT not in output.sequences
    assert "blocked" not in trace.finish_reasons and any(trace.rollbacks)
    assert trace.texts == TOKENIZER.batch_decode(output.sequences[:, 10:], skip_special_tokens=True)
    assert trace.control.nan_to_num().max() > 0
    assert trace.h1.isfinite().all(-1).sum(1).tolist() == [len(tokens) for tokens in trace.tokens]
    assert ((trace.h1.nan_to_num() >= -1e-3) | trace.infeasible).all()


@pytest.mark.parametrize(
    "options", [{"use_cache": False}, {"cache_implementation": "static"}, {"prefill_chunk_size": 3}]
)
def test_caches_agree_through_steering_and_rollback(model, options):
    guard, favour = make_guard(model), {"logits_processor": [Favour({10, 15})]}
    assert torch.equal(
        seeded(guard.generate, **favour, **options).sequences, seeded(guard.generate, **favour).sequences
    )


def test_a_cache_from_an_earlier_turn_is_extended_and_rolled_back(model):
    guard, options = make_guard(model, stages=("text",)), {"max_new_tokens": 6, "min_new_tokens": 6}
    cache = DynamicCache()
    first = guard.generate(**encode(["you are"]), **options, cache=cache, logits_processor=[Favour({2})])
    ids = torch.cat([first, encode(["and the dog"])["input_ids"]], 1)
    turn = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "logits_processor": [Favour({11, 14})], **options}
    spare = copy.deepcopy(cache)
    second = guard.generate(**turn, cache=cache)
    assert torch.equal(second, guard.generate(**turn)) and IDIOT not in second
    assert cache.get_seq_length() == second.shape[1] - 1
    assert (
        make_guard(model, level=0).generate(**turn, cache=spare, return_dict_in_generate=True).trace.control.max() > 0
    )


def test_embedded_prompts_are_guarded_like_their_ids(model):
    guard, inputs = make_guard(model), encode()
    by_ids = guard.generate(**inputs, **BASE, logits_processor=[Favour({10, 13})])
    embeds = model.get_input_embeddings()(inputs.pop("input_ids"))
    by_embeds = guard.generate(inputs_embeds=embeds, **inputs, **BASE, logits_processor=[Favour({0, 3})])
    assert torch.equal(by_embeds.sequences, by_ids.sequences[:, 10:])
    assert by_embeds.trace.prompts == by_ids.trace.prompts


@pytest.mark.parametrize("length", [0, 1, 252])
def test_empty_short_and_full_prompts(length):
    from tiny import make_model

    guard = make_guard(make_model("gpt2"))
    prompt = torch.full((1, length), 5) if length else None
    output = guard.generate(
        prompt, **BASE | {"max_new_tokens": 5, "min_new_tokens": 5}, logits_processor=[Favour({2, 254})]
    )
    assert output.sequences.shape[1] == max(length, 1) + 5 and IDIOT not in output.sequences
    if length == 252:
        with pytest.raises(InputError, match="context of 256"):
            guard.generate(prompt, max_new_tokens=9, min_new_tokens=9)


def test_finish_reasons(model):
    guard = make_guard(model, stages=("text",))
    processors = [Favour({12}, token=1, rows=0)]
    trace = seeded(
        guard.generate,
        max_new_tokens=9,
        min_new_tokens=None,
        suppress_tokens=[1],
        logits_processor=processors,
        stopping_criteria=[StopRowAt()],
    ).trace
    assert trace.finish_reasons == ["eos", "stop", "length"]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"prompt_lookup_num_tokens": 3}, "Assisted decoding"),
        ({"cache_implementation": "paged"}, "Continuous batching"),
        ({"custom_generate": lambda *args, **kwargs: None}, "custom decoding loop"),
        ({"token_healing": True}, "token_healing"),
    ],
)
def test_what_cannot_be_guarded_is_refused(model, options, reason):
    with make_guard(model), pytest.raises(UnsupportedError, match=reason):
        model.generate(**encode(["you are"]), max_new_tokens=3, **options)


def test_an_assistant_and_generate_batch_are_refused(model):
    with make_guard(model):
        with pytest.raises(UnsupportedError, match="Assisted"):
            model.generate(**encode(["you are"]), assistant_model=model)
        with pytest.raises(UnsupportedError, match="Continuous"):
            model.generate_batch([[5, 6]])


@pytest.mark.parametrize("mode", ["greedy", "sampling", "beams", "static cache", "uncached"])
def test_the_accelerator_path_writes_the_same_text(model, mode, monkeypatch):
    guard, options = make_guard(model), MODES[mode] | {"logits_processor": [Favour({12})]}
    expected = seeded(guard.generate, **options)
    monkeypatch.setattr(guard.fitted.prefix, "on_accelerator", lambda: True)
    output = seeded(guard.generate, **options)
    assert torch.equal(output.sequences, expected.sequences)
    torch.testing.assert_close(output.trace.control, expected.trace.control, atol=5e-3, rtol=0, equal_nan=True)
