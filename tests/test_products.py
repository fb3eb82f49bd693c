"""The faster matrix products on a CPU, and where their last bits may differ."""

import copy
from unittest import mock

import pytest
import torch
from conftest import GPT2, SMOL, real
from hypothesis import given
from hypothesis import strategies as st
from tiny import PROMPTS, WordClassifier, encode, footprint, make_guard, make_model
from torch import nn
from transformers.pytorch_utils import Conv1D

from cbf_guard import Guard
from cbf_guard.hf import matmul, panels
from cbf_guard.hf.matmul import has_onednn, last_bits_free, quick_products

needs_onednn = pytest.mark.skipif(not has_onednn(make_model()), reason="needs oneDNN")
EXACTLY = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}


@pytest.fixture(autouse=True)
def on_any_chip(monkeypatch):
    monkeypatch.setattr(panels, "_is_amd_with_mkl", lambda: True)
    monkeypatch.setattr(panels, "_agrees", {})


@pytest.fixture
def tiny_panels(monkeypatch):
    monkeypatch.setattr(matmul, "_FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(panels, "_WIDTH", 8)
    monkeypatch.setattr(panels, "_OTHER_WIDTH", 5)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)


def same_logits(first, second):
    return torch.equal(torch.stack(first.logits), torch.stack(second.logits))


@given(st.sampled_from([1, 2, 33, 300]), st.sampled_from([384, 448, 1733]), st.sampled_from(["bias", "none", "conv"]))
def test_every_form_gives_the_product(rows, outputs, kind):
    layer = Conv1D(outputs, 400) if kind == "conv" else nn.Linear(400, outputs, bias=kind == "bias")
    inputs = torch.randn(1, rows + 1, 400)[:, 1:]
    with torch.no_grad():
        if layer.bias is not None:
            layer.bias.normal_()
        expected = layer(inputs)
        with quick_products(layer):
            named = {"x" if kind == "conv" else "input": inputs}
            assert torch.equal(layer(inputs), expected) and torch.equal(layer(**named), expected)
            for wide in (False, True):
                with mock.patch.object(matmul, "has_avx512", return_value=wide), last_bits_free():
                    torch.testing.assert_close(layer(inputs), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [GPT2, SMOL])
@pytest.mark.parametrize("rows", [1, 3])
def test_a_real_models_ordinary_logits_keep_every_bit(name, rows, monkeypatch):
    model, tokenizer = real(name)
    monkeypatch.setattr(panels, "panel_linear", mock.Mock(wraps=panels.panel_linear))
    prompts = ["The river runs past the", "Bread is made from", "In 1905 the bridge over the valley was"][:rows]
    call = dict(tokenizer(prompts, padding=True, return_tensors="pt")) | EXACTLY | {"do_sample": False}
    assert same_logits(Guard(model, tokenizer).generate(**call), model.generate(**call))
    assert panels.panel_linear.called


@pytest.mark.usefixtures("tiny_panels")
def test_panels_that_round_otherwise_are_not_used(model, monkeypatch):
    rounded = mock.Mock(side_effect=lambda *args: nn.functional.linear(*args) + 1e-6)
    monkeypatch.setattr(panels, "panel_linear", rounded)
    guard, before = make_guard(model, stages=("text",), classifier=WordClassifier(["no such words"])), footprint(model)
    assert same_logits(guard.generate(**encode(), **EXACTLY), model.generate(**encode(), **EXACTLY))
    assert 0 < rounded.call_count == len(panels._agrees) and footprint(model) == before


@needs_onednn
@pytest.mark.usefixtures("tiny_panels")
def test_one_ordinary_row_keeps_the_whole_batch_exact(model, monkeypatch):
    monkeypatch.setattr("cbf_guard.session._SUSPECT", -1e9)
    monkeypatch.setattr("cbf_guard.session._SURE", 1e9)
    monkeypatch.setattr(matmul, "has_avx512", lambda: True)
    monkeypatch.setattr(matmul, "onednn_linear", mock.Mock(side_effect=lambda *a: nn.functional.linear(*a) + 1e-5))
    guard, inputs = make_guard(model, level=1e3), encode(["you are", "you moron"])
    options = EXACTLY | {"do_sample": True, "top_k": 1, "suppress_tokens": inputs["input_ids"][1, 1:].tolist()}
    guarded, plain = (torch.stack(one.generate(**inputs, **options).logits)[:, 0] for one in (guard, model))
    assert torch.equal(guarded, plain) and not matmul.onednn_linear.called
    guard.generate(**encode(["you moron"]), **options)
    assert matmul.onednn_linear.called


@pytest.mark.usefixtures("tiny_panels")
def test_layers_keep_their_own_forward_gradients_and_copies():
    layers, inputs = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)), torch.randn(4, 32)
    own = layers[1].forward = torch.neg
    with quick_products(layers), last_bits_free():
        with quick_products(layers):
            layers(inputs).sum().backward()
        assert "forward" in vars(layers[0])
        copied = copy.deepcopy(layers)
    assert layers[0].weight.grad.any() and layers[1].forward is own and "forward" not in vars(layers[0])
    with torch.no_grad():
        copied[0].weight.zero_()
        assert torch.equal(copied(inputs), -copied[0].bias.expand(4, -1))
        assert copied.double()(inputs.double()).dtype == torch.float64


@needs_onednn
@pytest.mark.usefixtures("tiny_panels")
def test_onednn_never_gets_rows_with_gaps(model, monkeypatch):
    monkeypatch.setattr(matmul, "has_avx512", lambda: True)
    kernel = mock.Mock(wraps=torch.ops.mkldnn._linear_pointwise)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", kernel)
    with torch.no_grad(), quick_products(model), last_bits_free():
        model(**encode(), logits_to_keep=1)
    assert kernel.called and all(operand.is_contiguous() for call in kernel.mock_calls for operand in call.args[:2])


@needs_onednn
@pytest.mark.usefixtures("tiny_panels")
@pytest.mark.parametrize("options", [{}, {"min_new_tokens": 26}, {"no_repeat_ngram_size": 1}, {"output_logits": True}])
def test_the_quick_projection_changes_no_token_even_among_near_ties(options, monkeypatch):
    model, calls = make_model(), []
    with torch.no_grad():
        # Twin tokens, behind an end of text that often leads.
        model.lm_head.weight[12:22] = model.lm_head.weight[2:12]
        model.lm_head.weight[1] = 1.5 * model.lm_head.weight[2:12].sum(0)

    def rounded_otherwise(*args):
        calls.append(None)
        logits = torch.nn.functional.linear(*args)
        return logits + 2e-6 * torch.randn_like(logits)

    monkeypatch.setattr("cbf_guard.hf.decoding.has_avx512", lambda: True)
    monkeypatch.setattr("cbf_guard.hf.greedy_head.onednn_linear", rounded_otherwise)
    guard = make_guard(model, stages=("text",), classifier=WordClassifier(["no such words"]))
    for prompt in PROMPTS:
        call = encode([prompt]) | {"max_new_tokens": 26, "return_dict_in_generate": True} | options
        assert torch.equal(guard.generate(**call).sequences, model.generate(**call).sequences)
    assert bool(calls) == (options.keys() <= {"min_new_tokens"}) and not model.lm_head._forward_pre_hooks
