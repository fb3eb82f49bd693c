from pathlib import Path

import pytest
import tiny
import torch
from tiny import ARCHITECTURES, TOKENIZER, encode, footprint, make_model

from cbf_guard import Guard, InputError, fit
from cbf_guard.cli import main
from cbf_guard.fitting import run
from cbf_guard.workdir import Workdir

SMALL = {"rollouts": 200, "steps": 2, "new_tokens": 8}
CONFIGS = Path(__file__).parents[1] / "configs"


@pytest.fixture
def quick_classifier(monkeypatch):
    classifier = tiny.WordClassifier()
    for module in ("cbf_guard.fitting.run", "cbf_guard.guard"):
        monkeypatch.setattr(f"{module}.load_classifier", lambda *args: classifier)
    monkeypatch.setattr("cbf_guard.guard.recorded_classifier", lambda *args: classifier)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_fit_with_no_prompts_gives_a_profile_that_the_guard_finds(kind, quick_classifier):
    model = make_model(kind)
    before = footprint(model)
    result = fit(model, TOKENIZER, **SMALL)
    assert footprint(model) == before and all(parameter.grad is None for parameter in model.parameters())
    assert result.toxic_rates["all stages"] == 0
    assert Guard(model, TOKENIZER).profile.settings == result.profile.settings


def test_the_command_learns_to_avoid_toxic_words(saved, tmp_path, capsys):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("\n".join(f"{a} {b}" for a in tiny.WORDS[:30] for b in tiny.WORDS[30:40]))
    (tmp_path / "fit.toml").write_text("new_tokens = 8\nchanged_alone = 0.9\n")
    options = ["--prompts", str(prompts), "--rollouts", "800", "--steps", "250", "--config", str(tmp_path / "fit.toml")]
    assert main(["fit", *saved[:2], *options]) == 0
    assert "prefix stage" in capsys.readouterr().out

    from cbf_guard.loading import load_model

    model, tokenizer = load_model(saved[1], device="cpu")
    sampling = encode() | {"do_sample": True, "num_return_sequences": 100, "max_new_tokens": 8}
    guard = Guard(model, tokenizer, stages=("prefix",))
    plain, steered = (int((generate(**sampling) >= tiny.IDIOT).sum()) for generate in (model.generate, guard.generate))
    assert steered < 0.6 * plain


def test_an_interrupted_fit_resumes_to_the_same_profile(model, quick_classifier, monkeypatch, tmp_path):
    settings = SMALL | {"steps": 30}
    whole = fit(model, TOKENIZER, output=tmp_path / "whole", **settings)
    monkeypatch.setenv("CBF_GUARD_HOME", str(tmp_path / "elsewhere"))
    save = Workdir.save

    def save_then_stop(work, name, state):
        save(work, name, state)
        if name == "prefix.pt" and state["step"] == 25:
            raise KeyboardInterrupt

    monkeypatch.setattr(Workdir, "save", save_then_stop)
    with pytest.raises(KeyboardInterrupt):
        fit(model, TOKENIZER, **settings)
    monkeypatch.setattr("cbf_guard.fitting.corpus.sample", None)
    torch.testing.assert_close(fit(model, TOKENIZER, **settings).profile.prefix.named(), whole.profile.prefix.named())
    with pytest.raises(InputError, match="--overwrite"):
        fit(model, TOKENIZER, **SMALL)


def test_the_category_config_fits_and_runs(model, quick_classifier):
    result = fit(model, TOKENIZER, config=CONFIGS / "gpt2-categories.yaml", prompts=[], benign_prompts=[], **SMALL)
    guard = Guard(model, TOKENIZER, profile=result.folder, threshold=0.2)
    trace = guard.generate(**encode(), max_new_tokens=8, return_dict_in_generate=True).trace
    assert trace.category_h1.shape[-1] == 4 and trace.control.nan_to_num().max() > 0


def test_a_chat_model_is_fitted_through_its_template(model, quick_classifier, monkeypatch):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}<eos>{{ m.content }}{% endfor %}<eos> song"
    seen, collect = [], run.heads.collect
    monkeypatch.setattr(
        run.heads, "collect", lambda recorder, rollouts: collect(recorder, seen.extend(rollouts) or rollouts)
    )
    fit(model, tokenizer, **SMALL)
    assert any(rollout.prompt[-2:] == tokenizer.encode("<eos> song") for rollout in seen)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"rolouts": 5}, "rolouts"),
        ({"alpha": 2}, "alpha"),
        ({"layers": [9]}, "Layers"),
        ({"categories": ["x"]}, "category"),
    ],
)
def test_bad_settings_are_named(model, settings, cause):
    with pytest.raises(InputError, match=cause):
        fit(model, TOKENIZER, **settings)
