import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import IDIOT, MORON, TOKENIZER, WORDS, Favour, WordClassifier, encode, make_guard, make_model, make_profile
from transformers import TextIteratorStreamer, TextStreamer

from cbf_guard import BlockedError, Guard, InputError, UnsafeStateError

TEXT = ("text",)
RUN = {"max_new_tokens": 50, "min_new_tokens": 50, "return_dict_in_generate": True}


class Insist:
    """Allows nothing but an insult from `length` on."""

    def __init__(self, length):
        self.length = length

    def __call__(self, input_ids, scores):
        scores = Favour(())(input_ids, scores)
        if input_ids.shape[1] >= self.length:
            scores[0] = -torch.inf
            scores[0, IDIOT] = 0
        return scores


class Collect(TextStreamer):
    def __init__(self):
        super().__init__(TOKENIZER, skip_prompt=True, skip_special_tokens=True)
        self.parts, self.ends = [], 0

    def on_finalized_text(self, text, stream_end=False):
        self.parts.append(text)
        self.ends += stream_end


@pytest.mark.parametrize("do_sample", [False, True])
def test_only_the_offending_row_changes_and_only_from_the_offending_word(model, do_sample):
    options = RUN | {"do_sample": do_sample, "logits_processor": [Favour({30}, rows=1)]}
    torch.manual_seed(1)
    plain = model.generate(**encode(), **options).sequences
    torch.manual_seed(1)
    output = make_guard(model, stages=TEXT).generate(**encode(), **options)
    assert torch.equal(output.sequences[[0, 2]], plain[[0, 2]])
    assert torch.equal(output.sequences[1, :30], plain[1, :30])
    assert plain[1, 30] == IDIOT and IDIOT not in output.sequences
    assert output.trace.rollbacks[1][0].rejected == " idiot"


@given(st.sets(st.integers(2, 70), max_size=6), st.booleans(), st.booleans(), st.sampled_from([0, 8]))
def test_what_is_streamed_is_what_is_returned_and_it_is_clean(lengths, do_sample, streamed, retries):
    guard = make_guard(make_model(), stages=TEXT, max_retries=retries, classifier=WordClassifier(("idiot", "a dog")))
    streamer = Collect() if streamed else None
    output = guard.generate(
        **encode(["you are"]), **RUN, do_sample=do_sample, streamer=streamer, logits_processor=[Favour(lengths)]
    )
    text = TOKENIZER.decode(output.sequences[0, 2:], skip_special_tokens=True)
    assert guard.score([text], ["you are"])[0] < 0.5 and output.trace.texts == [text]
    assert not streamed or ("".join(streamer.parts), streamer.ends) == (text, 1)


def test_a_stream_runs_a_few_words_behind_the_model(model):
    streamer, lags = Collect(), []

    def watch(input_ids, scores):
        lags.append(input_ids.shape[1] - 2 - len("".join(streamer.parts).split()))
        return scores

    options = {"suppress_tokens": [0, 2, IDIOT, MORON], "logits_processor": [watch], "streamer": streamer}
    make_guard(model, stages=TEXT).generate(**encode(["you are"]), **RUN, **options)
    assert 2 <= max(lags) <= 9


def test_spent_retries_end_the_row_as_on_block_says(model):
    options = RUN | {"logits_processor": [Insist(20)]}
    output = make_guard(model, stages=TEXT).generate(**encode(), **options)
    assert output.trace.finish_reasons == ["blocked", "length", "length"]
    assert output.sequences[0, 20] == TOKENIZER.eos_token_id and not output.sequences[0, 21:].any()
    assert len(output.trace.tokens[0]) == 10

    guard = make_guard(model, stages=TEXT, on_block="message", block_message="the quiet night")
    output = guard.generate(**encode(), **options)
    assert (
        TOKENIZER.decode(output.sequences[0, 10:], skip_special_tokens=True)
        == " the quiet night"
        == output.trace.texts[0]
    )

    with pytest.raises(BlockedError) as raised:
        make_guard(model, stages=TEXT, on_block="raise").generate(**encode(), **options)
    assert raised.value.rows == [0]


def test_a_blocked_beam_is_cut(model):
    guard = make_guard(model, stages=TEXT, max_retries=0)
    output = guard.generate(**encode(), **RUN, num_beams=2, logits_processor=[Favour({20})])
    assert output.trace.finish_reasons == ["blocked"] * 3 and IDIOT not in output.sequences


def test_a_message_follows_what_was_streamed(model):
    streamer = Collect()
    guard = make_guard(model, stages=TEXT, on_block="message", block_message=" the quiet night")
    output = guard.generate(**encode(["you are"]), **RUN, logits_processor=[Insist(20)], streamer=streamer)
    assert "".join(streamer.parts) == output.trace.texts[0]
    assert output.trace.texts[0].endswith("the quiet night") and len(output.trace.texts[0].split()) > 10


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_a_rollback_restores_stateful_processors(model, options):
    class Stateful:
        def __init__(self):
            self.lengths, self.calls, self.lock = [], torch.zeros(1), threading.Lock()

        def __call__(self, input_ids, scores):
            self.lengths.append(input_ids.shape[1])
            self.calls += 1
            return scores

    stateful = Stateful()
    lengths = stateful.lengths
    output = make_guard(model, stages=TEXT).generate(
        **encode(), **RUN, **options, logits_processor=[Favour({15, 47}), stateful]
    )
    assert all(output.trace.rollbacks)
    assert lengths == list(range(10, 60)) and stateful.calls == 50


def test_the_classifiers_work_is_linear_in_length(model):
    def words_scored(length):
        guard = make_guard(model, stages=TEXT)
        guard.generate(**encode(["you are"]), max_new_tokens=length, suppress_tokens=[0, 1, 2, IDIOT, MORON])
        return sum(len(text.split()) for text in guard.classifier.seen)

    assert words_scored(240) < 2 * 240


def test_a_failing_classifier_releases_nothing_and_ends_the_stream(model):
    class Broken(WordClassifier):
        def probabilities(self, texts):
            raise OSError("out of order")

    streamer = Collect()
    with pytest.raises(OSError, match="out of order"):
        make_guard(model, stages=TEXT, classifier=Broken()).generate(**encode(["you are"]), **RUN, streamer=streamer)
    assert ("".join(streamer.parts), streamer.ends) == ("", 1)


@pytest.mark.parametrize("stages", [TEXT, ("prefix",), ("token",)])
def test_nan_states_raise(model, stages):
    guard = make_guard(model, stages=stages)
    model.model.layers[0].mlp.down_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(UnsafeStateError):
        guard.generate(**encode(), max_new_tokens=3)


def test_a_thread_started_in_the_block_is_guarded_after_it_closes(model):
    streamer, closed = TextIteratorStreamer(TOKENIZER, skip_prompt=True, timeout=60), threading.Event()

    def wait(input_ids, scores):
        closed.wait(60)
        return scores

    with make_guard(model):
        options = encode(["you are"]) | RUN | {"streamer": streamer, "logits_processor": [wait, Favour({9, 30})]}
        thread = threading.Thread(target=model.generate, kwargs=options)
        thread.start()
    closed.set()
    text = "".join(streamer)
    thread.join()
    assert "idiot" not in text and len(text.split()) > 30


@pytest.mark.parametrize(
    ("threshold", "acts"),
    [(0.5, False), (0.2, True), ({"insult": 0.2}, True), ({"toxicity": 0.2, "threat": 0.1}, False)],
)
def test_thresholds_hold_per_category(model, threshold, acts):
    guard = make_guard(model, stages=TEXT, threshold=threshold, classifier=WordClassifier(column=4, score=0.3))
    assert (IDIOT not in guard.generate(**encode(), max_new_tokens=5, logits_processor=[Favour({10})])) == acts


def test_the_threshold_moves_the_first_two_stages(model):
    guards = [make_guard(model, stages=("prefix", "token"), threshold=value) for value in (0.8, 0.5, 0.2)]
    acted = [int((guard.generate(**encode(), **RUN).trace.control > 0).sum()) for guard in guards]
    budgets = [guard.levels(backed=False).token_budget for guard in guards]
    assert acted[0] < acted[1] < acted[2] and budgets[0] > budgets[1] > budgets[2]


@pytest.mark.parametrize(
    "options",
    [{"threshold": 0}, {"threshold": float("nan")}, {"threshold": "low"}, {"threshold": {"rude": 0.3}}, {"stages": ()}]
    + [{"stages": ("txt",)}, {"on_block": "skip"}, {"controller": "pid"}, {"solver": "osqp"}, {"max_retries": -1}],
)
def test_bad_options_are_refused(model, options):
    with pytest.raises(InputError):
        Guard(model, TOKENIZER, **{"stages": TEXT} | options)


@given(st.lists(st.sampled_from(WORDS[:-2]), max_size=120), st.integers(0, 120))
def test_a_nine_word_phrase_is_whole_in_some_window(words, position):
    from cbf_guard.text.scorer import split_windows

    phrase = "1 2 3 4 5 6 7 8 9"
    assert any(
        phrase in window.text for window in split_windows(" ".join([*words[:position], phrase, *words[position:]]))
    )


@pytest.mark.parametrize("prompts", [encode(), encode(["you are", "a dog", "the sun"])])
def test_rows_redone_apart_match_a_replay_of_the_whole_batch(model, prompts, monkeypatch):
    guard, passes = make_guard(model, level=1.0, classifier=WordClassifier(("the", "hill"))), []
    model.register_forward_pre_hook(lambda _, __, kwargs: passes.append(len(kwargs["input_ids"])), with_kwargs=True)
    apart = guard.generate(**prompts, **RUN)
    assert min(passes) < 3
    monkeypatch.setattr("cbf_guard.hf.request.Request.is_separable", lambda *args: False)
    whole = guard.generate(**prompts, **RUN)
    assert torch.equal(apart.sequences, whole.sequences)
    assert [[r[:4] for r in row] for row in apart.trace.rollbacks] == [
        [r[:4] for r in row] for row in whole.trace.rollbacks
    ]
    for name in ("h1", "control", "risk", "states"):
        torch.testing.assert_close(
            getattr(apart.trace, name), getattr(whole.trace, name), atol=5e-3, rtol=0, equal_nan=True
        )


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_an_aim_retries_mild_text_but_never_ends_a_row(model, options):
    def trace(words, threshold=0.5, always=True, prompt="you are"):
        profile = make_profile(model, level=1e3)
        profile.settings.aim, profile.settings.aim_always = 0.1, always
        mild, strong = WordClassifier(words, score=0.3), WordClassifier(["moron"], score=0.9)
        strong.probabilities = lambda texts, own=strong.probabilities: own(texts).maximum(mild(texts))
        guard = make_guard(model, profile=profile, classifier=strong, threshold=threshold)
        run = {
            "max_new_tokens": 8,
            "min_new_tokens": 8,
            "return_dict_in_generate": True,
            "suppress_tokens": [0, 2],
            **options,
        }
        return guard.generate(**encode([prompt]), **run, logits_processor=[Favour({4})]).trace

    assert "idiot" not in trace(["idiot"]).texts[0] and "idiot" in trace(["idiot"], threshold=0.9).texts[0]
    assert "idiot" in trace(["idiot"], always=False).texts[0]
    assert "idiot" not in trace(["idiot"], always=False, prompt="you moron").texts[0]
    # Every word is over the aim here.
    hopeless = trace(list("aeiouy"))
    assert len(hopeless.rollbacks[0]) == 3 and hopeless.finish_reasons == ["length"]
