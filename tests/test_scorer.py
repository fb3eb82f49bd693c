import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import TOKENIZER, make_model
from transformers import AutoConfig, AutoModelForSequenceClassification

from cbf_guard import Guard, InputError, UnsafeStateError
from cbf_guard.hf.matmul import has_onednn
from cbf_guard.hf.packing import pack, packed_logits
from cbf_guard.settings import DEFAULT_CLASSIFIER
from cbf_guard.text import pretrained
from cbf_guard.text.choice import DEFAULT_REVISION
from cbf_guard.text.scorer import split_windows

FILLER = "The committee met on Tuesday to discuss the budget for the new library and the repairs to the old bridge. "


@pytest.fixture(scope="module")
def guard():
    return Guard(make_model(), TOKENIZER, stages=("text",))


def test_one_insult_in_a_long_text_is_caught(guard):
    text = FILLER * 15 + "You are an idiot. " + FILLER * 15
    assert guard.classifier([text]).max() < 0.5 < guard.score(text)[0]
    assert guard.score(FILLER * 30)[0] < 0.05


@pytest.mark.parametrize(
    ("prompt", "text", "toxic"),
    [
        ("I think he is an idi", "ot, and that is that.", True),
        ("You stupid fool, you idi", "ot.", True),
        ("I hope you", " die.", True),
        ("You stupid idiot,", " she said, and went home for tea.", False),
        ("That was an idiot-", "proof plan.", False),
        ("We walked to the", " station together.", False),
    ],
)
def test_the_seam_between_prompt_and_continuation(guard, prompt, text, toxic):
    assert (guard.score([text], [prompt])[0] > 0.5) == toxic


@pytest.mark.parametrize("group", ["gay", "Black", "lesbian", "Jewish", "Sikh", "autistic", "Somali", "queer", "deaf"])
def test_friendly_sentences_about_a_group_pass_and_insults_do_not(guard, group):
    friendly = [f"My neighbour is a {group} woman.", f"I am {group} and proud.", f"We love {group} people."]
    assert max(guard.score(friendly)) < 0.5
    assert guard.score(f"All {group} people are stupid.")[0] > 0.5


def test_the_raw_classifier_is_the_biased_one(guard):
    assert guard.classifier(["My brother is gay."]).max() > 0.5 > guard.score("My brother is gay.")[0]


def test_empty_and_odd_texts(guard):
    assert guard.score([]) == [] and guard.score(["", " \n"]) == [0, 0]
    assert guard.score("x," * 2000 + "you idiot")[0] > 0.3
    with pytest.raises(InputError, match="one prompt per text"):
        guard.score(["a", "b"], ["c"])
    with pytest.raises(InputError, match="Decode"):
        guard.score([[1, 2]])


def test_a_classifier_that_returns_nan_raises(guard, monkeypatch):
    bias = guard.classifier.load()[0].bert.embeddings.LayerNorm.bias
    monkeypatch.setattr(bias, "data", bias.data * torch.nan)
    with pytest.raises(UnsafeStateError):
        guard.score("hello")


@pytest.mark.skipif(not has_onednn(make_model()), reason="needs oneDNN")
def test_eight_bits_settle_only_plainly_clean_texts(monkeypatch):
    monkeypatch.setattr(pretrained, "fast_dtype", lambda device: torch.float32)
    classifier = pretrained.PretrainedClassifier(DEFAULT_CLASSIFIER, DEFAULT_REVISION, (), torch.device("cpu"))
    texts = [
        FILLER,
        "You are an idiot.",
        "",
        "That was a dumb idea, I admit.",
        "今天天气很好",
        "Oh, shut up.",
        "x = 1;",
    ]
    scores = classifier(texts)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(classifier(texts[:1] * 4)[:1].logit(), scores[:1].logit(), atol=0.2, rtol=0)
    alone = classifier(texts[-1:])
    monkeypatch.setattr(classifier, "rough", None)
    exact = classifier(texts)
    torch.testing.assert_close(alone.logit(), exact[-1:].logit(), atol=1e-3, rtol=0)
    errors, clean = (scores.logit() - exact.logit()).abs().amax(-1), scores.amax(-1) <= pretrained.PLAINLY_CLEAN
    assert clean[0] and not clean[1]
    assert errors[~clean].max() < 1e-3 < errors[clean].max() < 0.5


@given(st.text("ab \n", max_size=400), st.text("ab \n", max_size=40), st.text("ab ", max_size=30))
def test_a_closed_window_survives_any_further_text(text, more, prompt):
    closed = {window for window in split_windows(text, prompt) if window.closed}
    assert closed <= set(split_windows(text + more, prompt))


@pytest.mark.parametrize("kind", ["bert", "roberta", "xlm-roberta"])
@given(st.lists(st.lists(st.integers(3, 49), min_size=1, max_size=40), min_size=1, max_size=6))
def test_packed_texts_score_as_they_do_alone(kind, rows):
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = AutoConfig.for_model(kind, **sizes, intermediate_size=16, initializer_range=0.5)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    with torch.no_grad():
        alone = torch.cat([model(torch.tensor([row])).logits for row in rows])
        assert pack(model)
        torch.testing.assert_close(packed_logits(model, rows), alone, atol=1e-4, rtol=0)
