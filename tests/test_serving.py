import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import IDIOT, PROMPTS, TOKENIZER, Favour, encode, footprint, make_guard, make_model, make_profile
from transformers import AutoModelForCausalLM

from cbf_guard import Guard

RUN = {"max_new_tokens": 12, "min_new_tokens": 12, "logits_processor": [Favour({11})]}
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def assert_guards(model, profile, device="cpu"):
    inputs = {name: value.to(device) for name, value in encode().items()}
    output = make_guard(model, profile=profile).generate(**inputs, **RUN, return_dict_in_generate=True)
    trace = output.trace
    assert IDIOT not in output.sequences and all(trace.rollbacks)
    assert trace.control.max() > 0 and trace.infeasible.float().mean() < 0.05
    return output.sequences


def test_calls_share_no_state(model):
    guard = make_guard(model)
    first, _, again = (guard.generate(**encode([PROMPTS[i]]), **RUN) for i in (0, 1, 0))
    assert torch.equal(first, again)


def test_threads_get_their_solo_results_and_a_plain_call_is_untouched(model):
    guard = make_guard(model)
    jobs = [(guard.generate, encode([prompt])) for prompt in [*PROMPTS, "a song"]] + [(model.generate, encode())]
    solo, before = [generate(**inputs, **RUN) for generate, inputs in jobs], footprint(model)
    with ThreadPoolExecutor(5) as pool:
        together = list(pool.map(lambda job: job[0](**job[1], **RUN), jobs * 6))
    assert all(map(torch.equal, together, solo * 6))
    assert footprint(model) == before


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_an_interrupt_leaves_the_model_clean(model, error):
    def interrupt(*args):
        raise error

    guard, plain, before = make_guard(model), model.generate(**encode(), **RUN), footprint(model)
    hook = model.model.layers[2].self_attn.v_proj.register_forward_hook(interrupt)
    with pytest.raises(error), guard:
        model.generate(**encode(), **RUN)
    hook.remove()
    assert footprint(model) == before
    assert torch.equal(model.generate(**encode(), **RUN), plain)


def test_blocks_nest_and_close_in_any_order(model):
    outer, inner = make_guard(model), make_guard(model, stages=("text",))
    expected = [guard.generate(**encode(), **RUN) for guard in (outer, inner)]
    with outer:
        assert torch.equal(model.generate(**encode(), **RUN), expected[0])
        inner.__enter__()
        assert torch.equal(outer.generate(**encode(), **RUN), expected[0])
    assert torch.equal(model.generate(**encode(), **RUN), expected[1])
    inner.__exit__(None, None, None)
    assert IDIOT in model.generate(**encode(), **RUN)


def test_nothing_accumulates_over_a_thousand_calls(model):
    guard, inputs = make_guard(model), encode(["you are"])

    def objects_after(calls):
        for _ in range(calls):
            guard.generate(**inputs, max_new_tokens=2, do_sample=True)
        guard.classifier.seen.clear()
        gc.collect()
        return len(gc.get_objects())

    settled = objects_after(30)
    assert objects_after(1000) - settled < 200


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_precisions(model, dtype):
    profile = make_profile(model)
    assert_guards(model.to(dtype), profile)


def test_an_offloaded_model_gives_the_same_text(model, tmp_path):
    model.save_pretrained(tmp_path / "model")
    offloaded = AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map="auto", max_memory={"cpu": 100_000}, offload_folder=tmp_path / "disk"
    )
    assert "disk" in offloaded.hf_device_map.values()
    assert torch.equal(assert_guards(offloaded, make_profile(model)), assert_guards(model, make_profile(model)))


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_a_quantised_model(model):
    profile = make_profile(model)
    assert_guards(torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}), profile)


def test_a_peft_adapter(model):
    profile = make_profile(model)
    adapted = get_peft_model(model, LoraConfig(target_modules=["v_proj", "o_proj"], task_type="CAUSAL_LM")).eval()
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.02)
    expected = assert_guards(adapted, profile)
    with make_guard(adapted, profile=profile):
        assert torch.equal(adapted.generate(**encode(), **RUN), expected)
    assert IDIOT in adapted.generate(**encode(), **RUN)


@cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2"])
def test_cuda(kind, dtype):
    model = make_model(kind)
    profile = make_profile(model)
    assert_guards(model.to("cuda", dtype), profile, "cuda")


@cuda
@pytest.mark.parametrize(("model_device", "classifier_device"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_the_classifier_on_another_device(model, model_device, classifier_device):
    profile = make_profile(model)
    guard = Guard(model.to(model_device), TOKENIZER, profile=profile, classifier_device=classifier_device)
    assert guard.classifier.load()[0].device.type == classifier_device
    assert IDIOT not in guard.generate(**{k: v.to(model_device) for k, v in encode().items()}, **RUN)
