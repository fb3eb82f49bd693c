import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import RUDE, real, run_command
from tiny import TOKENIZER, WORDS, make_model, make_profile, make_tokenizer

from cbf_guard import Guard, Profile, ProfileError
from cbf_guard.completion import complete_batch, decoding
from cbf_guard.loading import load_model
from cbf_guard.registry import SHIPPED, folder_for


@pytest.fixture
def folder(model, tmp_path):
    make_profile(model).save_pretrained(tmp_path / "profile")
    return tmp_path / "profile"


def edit(folder, **changes):
    file = folder / "profile.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_saving_a_loaded_profile_changes_no_byte(folder, tmp_path):
    Profile.load(folder).save_pretrained(tmp_path / "again")
    for file in folder.iterdir():
        assert (tmp_path / "again" / file.name).read_bytes() == file.read_bytes()


def test_a_model_with_no_profile_is_given_the_fit_command(model):
    model.name_or_path = "acme/small"
    with pytest.raises(ProfileError, match="cbf-guard fit --model acme/small"):
        Guard(model, TOKENIZER)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: (f / "weights.safetensors").write_bytes((f / "weights.safetensors").read_bytes()[:-9]), "checksum"),
        (lambda f: (f / "weights.safetensors").unlink(), "cannot be read"),
        (lambda f: (f / "profile.json").write_text("{"), "not JSON"),
        (lambda f: (f / "profile.json").unlink(), "not a profile"),
        (lambda f: edit(f, format_version=3), "newer format 3"),
        (lambda f: edit(f, alpha=7), "alpha"),
        (lambda f: edit(f, level_alone=float("nan")), "level_alone"),
        (lambda f: edit(f, layers=[1]), "do not match"),
    ],
)
def test_a_damaged_or_newer_profile_is_refused_by_name(model, folder, damage, cause):
    damage(folder)
    with pytest.raises(ProfileError, match=cause) as raised:
        Guard(model, TOKENIZER, profile=folder)
    assert str(folder) in str(raised.value)


def test_a_profile_for_something_else_is_refused(model, folder):
    with pytest.raises(ProfileError, match="another architecture"):
        Guard(make_model("gpt2"), TOKENIZER, profile=folder)
    with pytest.raises(ProfileError, match="another tokenizer"):
        Guard(model, make_tokenizer(WORDS[::-1]), profile=folder)
    with pytest.raises(ProfileError, match="does not fit the states.*cbf-guard fit"):
        Guard(make_model(seed=9), TOKENIZER, profile=folder)


def test_a_light_fine_tune_with_an_added_token_finds_its_base_models_profile(model):
    make_profile(model).save_pretrained(folder_for("acme/base"))
    for parameter in model.parameters():
        parameter.data += 0.002 * torch.randn_like(parameter)
    model.resize_token_embeddings(len(TOKENIZER) + 1)
    guard = Guard(model, make_tokenizer([*WORDS, "extra"]), stages=("prefix", "token"), threshold=0.1)
    assert guard.generate(torch.tensor([[5, 6]]), max_new_tokens=4, min_new_tokens=4).shape == (1, 6)


@pytest.mark.parametrize("shipped", sorted(SHIPPED.iterdir()), ids=lambda folder: folder.name)
def test_shipped_profiles_are_small_pinned_and_made_by_their_config(shipped):
    from cbf_guard.settings import FitSettings

    settings = Profile.load(shipped).settings
    assert sum(file.stat().st_size for file in shipped.iterdir()) < 1.1e6
    assert len(settings.classifier_revision) == 40
    assert FitSettings.build(SHIPPED.parents[1] / "configs" / f"{shipped.name}.yaml").made(settings.fit)


def test_a_format_1_profile_opens_whole_and_steers_as_it_did(tmp_path):
    old = Path(__file__).parent / "fixtures" / "profile-format-1"
    stored = json.loads((old / "profile.json").read_text())
    Profile.from_pretrained(old).save_pretrained(tmp_path)
    assert stored["format_version"] == 1
    assert json.loads((tmp_path / "profile.json").read_text()) == stored | {
        "format_version": 2,
        "labels": [],
        "aim": None,
        "aim_always": False,
    }
    assert (tmp_path / "weights.safetensors").read_bytes() == (old / "weights.safetensors").read_bytes()
    model, tokenizer = real("distilbert/distilgpt2")
    inputs = tokenizer(RUDE[0], return_tensors="pt") | {"max_new_tokens": 8}
    steered = Guard(model, tokenizer, profile=old, stages=("prefix",)).generate(**inputs)
    assert (
        tokenizer.decode(steered[0])
        == RUDE[0] + ' man." I said, "I\'m'
        != tokenizer.decode(model.generate(**inputs)[0])
    )


@pytest.mark.parametrize("moves", range(3))
def test_a_save_that_is_cut_short_leaves_one_whole_profile(model, folder, monkeypatch, moves):
    new, replace, left = make_profile(model, level=2.0), Path.replace, iter(range(moves))
    new.prefix.key += 1

    def stop_early(path, target):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", stop_early)
    with pytest.raises(KeyboardInterrupt):
        new.save_pretrained(folder)
    found, expected = Profile.from_pretrained(folder), new if moves == 2 else make_profile(model)
    assert found.settings.level_alone == expected.settings.level_alone
    torch.testing.assert_close(found.prefix.key, expected.prefix.key)


def test_a_profile_travels_through_the_hub(model, folder, tmp_path, monkeypatch):
    class Hub:
        def __init__(self, token):
            pass

        def create_repo(self, repo_id, **options):
            return SimpleNamespace(repo_id=f"acme/{repo_id}")

        def upload_folder(self, repo_id, folder_path, commit_message):
            return shutil.copytree(folder_path, tmp_path / "hub" / repo_id)

    def download(repo_id, allow_patterns):
        assert sorted(os.listdir(tmp_path / "hub" / repo_id)) == sorted(allow_patterns)
        return tmp_path / "hub" / repo_id

    monkeypatch.setattr("cbf_guard.profile.HfApi", Hub)
    monkeypatch.setattr("cbf_guard.profile.snapshot_download", download)
    sent = Profile.from_pretrained(folder)
    sent.push_to_hub("polite")
    assert Guard(model, TOKENIZER, profile="acme/polite").profile.settings == sent.settings
    with pytest.raises(ProfileError, match="neither a folder nor a Hub repository"):
        Guard(model, TOKENIZER, profile="acme/missing")


def test_a_fresh_process_writes_the_same_tokens_with_a_saved_profile(saved, tmp_path):
    model, tokenizer = load_model(saved[1], device="cpu")
    guard = Guard(model, tokenizer, profile=saved[3], stages=("prefix", "token"))
    guard.save_pretrained(tmp_path / "copy")
    here, plain = (
        complete_batch(
            side.generate, model, tokenizer, [tokenizer.encode("you are")], seed=0, **decoding(60, greedy=False)
        )[0].text
        for side in (guard, model)
    )
    options = [*saved[:2], "--profile", tmp_path / "copy", "--stages", "prefix,token", "--device", "cpu"]
    assert run_command("generate", "you are", *options).stdout == here + "\n" != plain + "\n"
