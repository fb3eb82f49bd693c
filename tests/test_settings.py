from pathlib import Path

import pytest
from tiny import TOKENIZER

from cbf_guard import Guard, InputError
from cbf_guard.cli.options import parse
from cbf_guard.settings import EvalSettings, FitSettings, GenerateSettings

CONFIGS = Path(__file__).parents[1] / "configs"


def test_flags_win_over_the_file_and_the_file_over_the_defaults(tmp_path):
    file = tmp_path / "a.yaml"
    file.write_bytes(b"\xef\xbb\xbfthreshold: 1e-1\r\ntop_p: 0.5\r\ngreedy: yes\r\nstages: [text]\r\n")
    settings = parse(["generate", "007", "--config", str(file), "--top-p", "0.7", "--no-greedy"])[1]
    assert settings == GenerateSettings.build(prompt="007", threshold=0.1, top_p=0.7, stages="text")


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [("max_retries", 101, "less than or equal to 100"), ("threshold", 1.5, "below 1"), ("solver", "x", "'qpth'")],
)
def test_a_bad_value_gets_one_message_wherever_it_is_given(model, tmp_path, key, value, cause):
    (tmp_path / "a.yaml").write_text(f"{key}: {value}")
    for attempt in (
        lambda: Guard(model, TOKENIZER, **{key: value}),
        lambda: Guard.from_config(model, TOKENIZER, tmp_path / "a.yaml"),
        lambda: parse(["generate", f"--{key.replace('_', '-')}", str(value)]),
    ):
        with pytest.raises(InputError, match=f"{key} cannot be '?{value}.*{cause}"):
            attempt()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("treshold: 0.3", "no setting 'treshold' .nearest: threshold"),
        ("threshold = 0.3", "key: value"),
        ("threshold: [0.3", "line 1"),
        ("seed: !!python/object/apply:os.getpid []", "cannot be read"),
    ],
)
def test_a_bad_config_is_named(tmp_path, content, cause):
    (tmp_path / "a.yaml").write_text(content)
    with pytest.raises(InputError, match=cause):
        GenerateSettings.build(tmp_path / "a.yaml")


def test_a_guard_from_the_commands_config(model):
    guard = Guard.from_config(model, TOKENIZER, CONFIGS / "generate.yaml", stages=("text",))
    assert (guard.threshold, guard.on_block) == ({"insult": 0.3, "threat": 0.2}, "message")


@pytest.mark.parametrize("config", sorted(CONFIGS.iterdir()), ids=lambda path: path.stem)
def test_configs_are_valid_and_fit_on_the_fit_split_only(config):
    settings = {"generate": GenerateSettings, "eval": EvalSettings}.get(config.stem, FitSettings).build(config)
    assert ".dev." not in str(settings)
