"""Loading a model by name, for the command line and the fit."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from cbf_guard.errors import GuardError, InputError, UnsupportedError
from cbf_guard.parallel import team


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it natively, else float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def usable_device(device: torch.device | str | None) -> torch.device:
    try:
        return torch.empty(0, device=device or team.device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(f"The device {device!r} is not usable here ({error}). Try cpu or cuda.") from error


@contextmanager
def loading(what: str) -> Iterator[None]:
    """Turns transformers' errors about a name into one line."""
    try:
        yield
    except GuardError:
        raise
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{what} cannot be loaded. Give a Hub id or a local folder. ({cause})") from error


def load_model(name: str, *, dtype: torch.dtype | str | None = None, device: str | None = None) -> tuple[Any, Any]:
    """A causal model and its tokenizer. By default in float32 on a CPU, and as it was saved on a GPU."""
    target = usable_device(device)
    dtype = dtype or ("float32" if target.type == "cpu" else "auto")
    with loading(f"The model {name}"):
        if AutoConfig.from_pretrained(name).is_encoder_decoder:
            raise UnsupportedError(f"{name} is an encoder-decoder model. Use a decoder-only model.")
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        return model.to(target).eval(), AutoTokenizer.from_pretrained(name)


def load_for_bulk_work(name: str, device: str | None = None) -> tuple[Any, Any]:
    """A private copy of a model in the fastest precision at hand, for fitting and judging."""
    model, tokenizer = load_model(name, dtype=fast_dtype(usable_device(device)), device=device)
    head = model.get_output_embeddings()
    if type(head) is torch.nn.Linear and not getattr(model.config.get_text_config(), "final_logit_softcapping", None):
        # GPT-2's logits lie near -100, where bfloat16 cannot tell values 0.5 apart. Subtracting the mean
        # output embedding centres them and changes no probability.
        weight = head.weight.detach()
        head.weight = torch.nn.Parameter((weight.float() - weight.float().mean(0)).to(weight.dtype))
    return model, tokenizer


def weights_version(name: str) -> float:
    """Changes when a local model is saved again."""
    return max((file.stat().st_mtime for file in Path(name).glob("*.*")), default=0) if Path(name).is_dir() else 0
