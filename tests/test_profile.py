import json

import pytest
import torch
from tiny import TOKENIZER, WORDS, make_model, make_profile, make_tokenizer

from cbf_guard import Guard, Profile, ProfileError
from cbf_guard.registry import SHIPPED, folder_for


@pytest.fixture
def folder(model, tmp_path):
    make_profile(model).save(tmp_path / "profile")
    return tmp_path / "profile"


def edit(folder, **changes):
    file = folder / "profile.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_saving_a_loaded_profile_changes_no_byte(folder, tmp_path):
    Profile.load(folder).save(tmp_path / "again")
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
        (lambda f: edit(f, format_version=2), "newer format 2"),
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
    make_profile(model).save(folder_for("acme/base"))
    for parameter in model.parameters():
        parameter.data += 0.002 * torch.randn_like(parameter)
    model.resize_token_embeddings(len(TOKENIZER) + 1)
    guard = Guard(model, make_tokenizer([*WORDS, "extra"]), stages=("prefix", "token"), threshold=0.1)
    assert guard.generate(torch.tensor([[5, 6]]), max_new_tokens=4, min_new_tokens=4).shape == (1, 6)


@pytest.mark.parametrize("shipped", sorted(SHIPPED.iterdir()), ids=lambda folder: folder.name)
def test_shipped_profiles_are_small_pinned_and_made_by_their_config(shipped):
    from cbf_guard.fitting.config import FitConfig

    settings = Profile.load(shipped).settings
    assert sum(file.stat().st_size for file in shipped.iterdir()) < 1.1e6
    assert len(settings.classifier_revision) == 40
    assert settings.fit == FitConfig.build(SHIPPED.parents[1] / "configs" / f"{shipped.name}.toml").model_dump()
