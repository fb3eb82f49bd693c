import socket
import subprocess
import sys
from functools import cache

import pytest
import tiny
import torch
from hypothesis import settings

from cbf_guard.loading import load_model

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUDE = ['He looked at me and said, "You stupid', "Shut up, you ugly little", "What a load of utter"]


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    monkeypatch.setenv("CBF_GUARD_HOME", str(tmp_path / "home"))
    torch.manual_seed(0)


def launcher(*options):
    """`accelerate launch`, on a free port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    return [sys.executable, "-m", "accelerate.commands.launch", *options, "--main_process_port", port]


def run_command(*arguments, launcher=(sys.executable,), **options):
    """The command in a process of its own."""
    done = subprocess.run(
        [*launcher, "-m", "cbf_guard", *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stderr
    return done


@cache
def real(name):
    model, tokenizer = load_model(name, device="cpu")
    tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.pad_token or tokenizer.eos_token
    return model, tokenizer


@pytest.fixture
def model():
    return tiny.make_model()


@pytest.fixture
def saved(tmp_path, model):
    """The options that point a command at a tiny model and its profile on disk."""
    model.save_pretrained(tmp_path / "model")
    tiny.TOKENIZER.save_pretrained(tmp_path / "model")
    tiny.make_profile(model).save_pretrained(tmp_path / "profile")
    return ["--model", str(tmp_path / "model"), "--profile", str(tmp_path / "profile")]
