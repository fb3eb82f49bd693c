"""Finds the parts of a decoder that the guard reads, by their usual names."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from cbf_guard.control.prefix import Projections
from cbf_guard.errors import UnsupportedError

_ATTENTION = ("self_attn", "attn", "attention", "self_attention")
_OUT_PROJECTION = ("o_proj", "out_proj", "c_proj", "dense")
_INPUT_NORM = ("input_layernorm", "ln_1", "self_attn_layer_norm", "operator_norm", "ln_attn")
# Where the values lie in each projection's output, given the number of value heads and their size.
_VALUES: dict[str, Callable[[Tensor, int, int], Tensor]] = {
    "v_proj": lambda out, heads, size: out,
    "c_attn": lambda out, heads, size: out[:, -heads * size :],
    "qkv_proj": lambda out, heads, size: out[:, -heads * size :],
    "query_key_value": lambda out, heads, size: out.reshape(len(out), heads, -1)[..., -size:].flatten(1),
}
# Large probes keep a bias from swamping the weights in half precision.
_PROBE_SCALE = 16.0


def unwrap(model: Any) -> Any:
    """The transformers model inside a PEFT or torch.compile wrapper."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def require_decoder(model: Any) -> None:
    if not hasattr(model, "generate"):
        raise UnsupportedError(f"{type(model).__name__} cannot generate. Load it with AutoModelForCausalLM.")
    if model.config.is_encoder_decoder:
        raise UnsupportedError(
            f"{type(model).__name__} is an encoder-decoder model. The guard reads prompt and continuation "
            "as one causal sequence, so use a decoder-only model."
        )


def _child(module: nn.Module, names: Sequence[str]) -> Any:
    return next((child for name in names if isinstance(child := getattr(module, name, None), nn.Module)), None)


def probe_linear(module: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """`inputs` [n, d] times a linear module's weight, and its bias, in float32.

    Calling the module reads quantised, offloaded and adapted weights alike; `forward` skips our own hooks.
    """
    batch = torch.cat([inputs * _PROBE_SCALE, torch.zeros_like(inputs[:1])])
    with torch.no_grad():
        out = module.forward(batch[None])[0].to(inputs.device, torch.float32)
    return (out[:-1] - out[-1]) / _PROBE_SCALE, out[-1].clone()


def _read_linear(module: Any, width: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """The weight [`width`, outputs] and bias of a linear module, in float32. A plain one's are not copied."""
    plain = type(module) in (nn.Linear, Conv1D) and "forward" not in vars(module)
    if not plain or type(module.weight) is not nn.Parameter:
        return probe_linear(module, torch.eye(width, dtype=like.dtype, device=like.device))
    weight = module.weight.detach().float()
    weight = weight if type(module) is Conv1D else weight.T
    return weight, weight.new_zeros(weight.shape[1]) if module.bias is None else module.bias.detach().float()


def _probe_norm(norm: nn.Module | None, like: Tensor) -> tuple[Tensor, Tensor, bool]:
    """The gain and bias of a normalisation, and whether it subtracts the mean."""
    ones = torch.ones(like.shape[-1], device=like.device)
    if norm is None:
        return ones, ones * 0, False
    signs = ones.clone()
    signs[::2] = -1
    with torch.no_grad():
        probes = torch.stack([ones * 0, signs, ones]).to(like.dtype)
        bias, signed, constant = norm.forward(probes[None])[0].float()
    gain = (signed - bias) * signs
    return gain, bias, bool((constant - bias).norm() < 0.1 * gain.norm())


@dataclass
class Site:
    """One decoder layer that has softmax attention."""

    block: nn.Module
    attention: nn.Module
    out_projection: nn.Module
    value_name: str
    input_norm: nn.Module | None
    output_norm: nn.Module | None
    output_scale: float

    def state(self, residual: Tensor, output: Tensor) -> Tensor:
        """The residual stream after attention, rounded as the model rounds it, in float32."""
        output = output.to(residual.dtype)
        if self.output_norm is not None:
            output = self.output_norm.forward(output)
        return torch.add(residual, output, alpha=self.output_scale).float()

    def projections(self, like: Tensor, heads: int, value_heads: int, size: int) -> Projections:
        """Read the layer's linear maps. `like` is a state that gives width, dtype and device."""
        weight, bias = _read_linear(getattr(self.attention, self.value_name), like.shape[-1], like)
        pick = _VALUES[self.value_name]
        weight, bias = pick(weight, value_heads, size).T, pick(bias[None], value_heads, size)[0]
        gain, shift, centred = _probe_norm(self.input_norm, like)
        return Projections(
            value_gain=gain,
            value_weight=weight,
            value_bias=bias + weight @ shift,
            out_weight=_read_linear(self.out_projection, heads * size, like)[0].T,
            out_gain=_probe_norm(self.output_norm, like)[0] * self.output_scale,
            centred=centred,
            normalised_output=self.output_norm is not None,
        )


def _site(block: nn.Module) -> Site | None:
    attention = _child(block, _ATTENTION)
    if attention is None or not hasattr(attention, "config"):
        return None
    out_projection = _child(attention, _OUT_PROJECTION)
    value_name = next((name for name in _VALUES if _child(attention, [name]) is not None), None)
    if out_projection is None or value_name is None:
        return None
    # Llama gives this name to the norm before the MLP; it follows attention only beside a second such norm.
    sandwiched = hasattr(block, "post_feedforward_layernorm")
    output_norm = _child(block, ["post_attention_layernorm" if sandwiched else "post_self_attn_layernorm"])
    scale = getattr(block, "residual_multiplier", 1.0)
    return Site(block, attention, out_projection, value_name, _child(block, _INPUT_NORM), output_norm, scale)


def find_sites(model: Any) -> dict[int, Site]:
    """The layers that can carry the prefix, by index. Recurrent and convolutional layers are left out."""
    depth = model.config.get_text_config().num_hidden_layers
    for blocks in model.get_decoder().modules():
        if isinstance(blocks, nn.ModuleList) and len(blocks) == depth:
            sites = {index: site for index, block in enumerate(blocks) if (site := _site(block))}
            if sites:
                return sites
    raise unsteerable(model)


def unsteerable(model: Any) -> UnsupportedError:
    return UnsupportedError(
        f"{type(model).__name__} does not run its attention through transformers' attention interface with "
        'separate value and output projections, so no prefix can enter it. Use stages=("text",).'
    )


def input_device(model: Any) -> torch.device:
    """Where inputs belong; an offloaded model moves them itself."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Turn dropout off, and leave each module's mode as it was found."""
    training = [module for module in model.modules() if module.training]
    try:
        model.eval()
        yield
    finally:
        for module in training:
            module.training = True
