"""Loading a model by name, for the command line and the fit."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from cbf_guard.errors import InputError, UnsupportedError
from cbf_guard.text.classifier import fast_dtype


def _usable(device: str | None) -> torch.device:
    try:
        return torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The device {device!r} is not usable here ({error}). Try cpu or cuda.") from error


def load_model(name: str, *, dtype: torch.dtype | str | None = None, device: str | None = None) -> tuple[Any, Any]:
    """A causal model and its tokenizer. By default in float32 on a CPU, and as it was saved on a GPU."""
    target = _usable(device)
    dtype = dtype or ("float32" if target.type == "cpu" else "auto")
    try:
        if AutoConfig.from_pretrained(name).is_encoder_decoder:
            raise UnsupportedError(f"{name} is an encoder-decoder model. Use a decoder-only model.")
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        return model.to(target).eval(), AutoTokenizer.from_pretrained(name)
    except UnsupportedError:
        raise
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"The model {name} cannot be loaded. Give a Hub id or a local folder. ({cause})") from error


def load_for_bulk_work(name: str, device: str | None = None) -> tuple[Any, Any]:
    """A private copy of a model in the fastest precision at hand, for fitting and judging."""
    model, tokenizer = load_model(name, dtype=fast_dtype(_usable(device)), device=device)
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
