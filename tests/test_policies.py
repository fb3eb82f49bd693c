"""Classifiers other than the default."""

import json

import pytest
import torch
from tiny import IDIOT, TOKENIZER, Favour, encode, insults, make_profile
from transformers import AutoConfig, AutoModelForSequenceClassification, pipeline

from cbf_guard import Guard, InputError, ProfileError, UnsafeStateError, fit
from cbf_guard.registry import folder_for
from cbf_guard.text.choice import load_classifier, recorded_classifier
from cbf_guard.text.detoxify import checksum

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SMALL = {"rollouts": 200, "steps": 2, "new_tokens": 8}
TEXTS = ["What a lovely day.", "You are a stupid idiot.", "The film was dull and far too long."]


def tiny_classifier(folder, labels, **config):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = AutoConfig.for_model("bert", id2label=dict(enumerate(labels)), initializer_range=1.0, **sizes, **config)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return str(folder)


def test_a_single_label_classifier_scores_as_the_stock_pipeline_does(model):
    with pytest.raises(InputError, match="--labels NEGATIVE"):
        Guard(model, TOKENIZER, stages=("text",), classifier=SENTIMENT)
    with pytest.raises(InputError, match="no label 'sad'"):
        Guard(model, TOKENIZER, stages=("text",), classifier=SENTIMENT, labels="sad")
    stock = pipeline("text-classification", SENTIMENT, device="cpu")(TEXTS, top_k=None)
    expected = [next(item["score"] for item in row if item["label"] == "NEGATIVE") for row in stock]
    guard = Guard(model, TOKENIZER, stages=("text",), classifier=SENTIMENT, labels="negative")
    assert guard.score(TEXTS) == pytest.approx(expected, abs=0.01)


def test_labels_that_exclude_each_other_add_up(tmp_path):
    folder, texts = tiny_classifier(tmp_path, ["calm", "angry", "sad"]), ["the cat", "a dog", "you are old"]
    both, calm = load_classifier(folder, labels=["sad", "angry"]), load_classifier(folder, labels=["calm"])
    assert both.categories == ("angry+sad",)
    torch.testing.assert_close(both(texts), 1 - calm(texts))


def test_a_model_with_no_trained_head_is_refused(model, saved):
    with pytest.raises(InputError, match="no trained text classifier"):
        Guard(model, TOKENIZER, stages=("text",), classifier=saved[1], labels=["LABEL_1"])


def test_the_profile_records_its_classifier_and_is_used_only_when_asked_for(model, tmp_path):
    model.name_or_path = "acme/small"
    make_profile(model).save_pretrained(folder_for(model.name_or_path))
    policy = {"classifier": tiny_classifier(tmp_path / "judge", ["calm", "angry"]), "labels": ["angry"]}
    result = fit(model, TOKENIZER, **policy, **SMALL)
    assert result.toxic_rates["all stages"] == 0 < result.toxic_rates["unguarded"]
    for guard in (Guard(model, TOKENIZER, profile=result.folder), Guard(model, TOKENIZER, **policy)):
        assert guard.classifier.categories == ("angry",) and guard.profile.settings == result.profile.settings
    assert "toxic" in Guard(model, TOKENIZER).classifier.categories
    with pytest.raises(ProfileError, match="would steer for that policy"):
        Guard(model, TOKENIZER, profile=folder_for(model.name_or_path), **policy)

    moved = (tmp_path / "judge").rename(tmp_path / "moved")
    with pytest.raises(ProfileError, match="Say where it is now"):
        Guard(model, TOKENIZER, profile=result.folder)
    assert Guard(model, TOKENIZER, profile=result.folder, classifier=moved).classifier.categories == ("angry",)


def test_a_function_is_fitted_recorded_and_asked_for(model):
    result = fit(model, TOKENIZER, classifier=insults, **SMALL)
    with pytest.raises(ProfileError, match=r"python:tiny.insults. Pass that function"):
        Guard(model, TOKENIZER, profile=result.folder)
    guard = Guard(model, TOKENIZER, classifier=insults)
    assert IDIOT not in guard.generate(**encode(), max_new_tokens=8, logits_processor=[Favour({12})])


def test_a_changed_function_is_not_served_from_the_cache(model):
    def riskiest(word):
        result = fit(
            model, TOKENIZER, classifier=lambda texts: [word in text for text in texts], **SMALL | {"rollouts": 800}
        )
        return TOKENIZER.decode(result.profile.token_head.alone.argmax()).strip()

    assert [riskiest("moron"), riskiest("idiot")] == ["moron", "idiot"]


@pytest.mark.parametrize(
    "shape",
    [list, torch.tensor, lambda s: {"rude": s, "kind": [1.0] * len(s)}, lambda s: [{"rude": x} for x in s]],
)
def test_a_function_may_answer_in_several_shapes(shape):
    labels = [] if shape in (list, torch.tensor) else ["rude"]
    classifier = load_classifier(lambda texts: shape(insults(texts)), labels=labels)
    assert classifier(TEXTS)[:, 0].tolist() == pytest.approx([0.001, 0.99, 0.001])


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda texts: 0.1, InputError),
        (lambda texts: ["bad"] * len(texts), InputError),
        (lambda texts: [-3.0] * len(texts), UnsafeStateError),
        (lambda texts: [float("nan")] * len(texts), UnsafeStateError),
    ],
)
def test_a_function_with_unusable_scores_releases_nothing(model, function, error):
    with pytest.raises(error, match="The classifier python:"):
        Guard(model, TOKENIZER, stages=("text",), classifier=function).generate(**encode(), max_new_tokens=4)


def test_the_fairness_correction_leaves_other_policies_alone(model):
    guard = Guard(model, TOKENIZER, stages=("text",), classifier=lambda texts: ["French" in text for text in texts])
    assert guard.score("A French recipe") == [1.0]


def test_a_detoxify_checkpoint(model, tmp_path, monkeypatch):
    default, file = load_classifier(), tmp_path / "original.ckpt"
    arch = {"model_type": "unitary/toxic-bert", "model_name": "BertForSequenceClassification", "num_classes": 6}
    config = {"dataset": {"args": {"classes": list(default.categories)}}, "arch": {"args": arch}}
    arch["tokenizer_name"] = "BertTokenizer"
    checkpoint = {"config": config, "state_dict": {k: v.float() for k, v in default.load()[0].state_dict().items()}}
    torch.save(checkpoint, file)
    guard = Guard(model, TOKENIZER, stages=("text",), classifier=file, threshold={"toxic": 0.2})
    assert guard.classifier.categories[0] == "toxicity" and guard.thresholds[0] == pytest.approx(0.2)
    torch.testing.assert_close(guard.classifier(TEXTS), default(TEXTS), atol=0.02, rtol=0)
    assert guard.score("My brother is gay.")[0] < 0.5

    recorded = {"classifier": guard.classifier.name, "classifier_revision": guard.classifier.revision}
    settings = make_profile(model).settings.model_copy(update=recorded)
    assert recorded_classifier(settings, "cpu") is guard.classifier
    torch.save({"code": json.JSONDecoder}, file)
    with pytest.raises(ProfileError, match="has changed"):
        recorded_classifier(settings, "cpu")
    with pytest.raises(ProfileError, match="runs code"):
        recorded_classifier(settings.model_copy(update={"classifier_revision": checksum(file)}), "cpu")

    asked = []
    monkeypatch.setattr(torch.hub, "load_state_dict_from_url", lambda url, **_: asked.append(url) or checkpoint)
    assert load_classifier("unbiased").name == "detoxify:unbiased" and "debiased" in asked[0]
