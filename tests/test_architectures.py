import pytest
import torch
from tiny import (
    ARCHITECTURES,
    IDIOT,
    PROMPTS,
    TOKENIZER,
    Favour,
    encode,
    footprint,
    make_guard,
    make_model,
    make_profile,
)
from transformers import AutoModelForSeq2SeqLM, T5Config

from cbf_guard import Guard, UnsupportedError
from cbf_guard.hf.layout import find_sites
from cbf_guard.steering import Steering

LONG = {"max_new_tokens": 14, "min_new_tokens": 14, "return_dict_in_generate": True, "output_logits": True}
_MLP_NORMS = ("pre_feedforward_layernorm", "ln_2", "ffn_norm", "final_layer_norm", "post_attention_layernorm")


@pytest.fixture(params=ARCHITECTURES)
def model(request):
    return make_model(request.param)


def generate_and_recompute_h1(guard, inputs, **options):
    """The trace, and h1 worked out afresh from the states that the model's own MLPs were given."""
    profile, rows = guard.profile, len(inputs["input_ids"])
    blocks = [find_sites(guard.model)[layer].block for layer in profile.settings.layers]
    seen = [[] for _ in range(len(blocks) + 1)]

    def keep(point, state):
        seen[point].append(state.reshape(rows, -1, state.shape[-1])[:, -1].float())

    hooks = [blocks[0].register_forward_pre_hook(lambda _, args: keep(0, args[0]))]
    for point, block in enumerate(blocks, 1):
        norm = next(getattr(block, name) for name in _MLP_NORMS if hasattr(block, name))
        if getattr(block, "use_parallel_residual", False):
            # The MLP runs beside attention here, so the state after attention is the block's output without it.
            mlp = []
            hooks.append(block.mlp.register_forward_hook(lambda _, __, out, mlp=mlp: mlp.append(out)))
            hooks.append(block.register_forward_hook(lambda _, __, out, p=point, mlp=mlp: keep(p, out - mlp.pop())))
        else:
            hooks.append(norm.register_forward_pre_hook(lambda _, args, point=point: keep(point, args[0])))
    trace = guard.generate(**inputs, **options).trace
    for hook in hooks:
        hook.remove()

    heads, h = profile.barrier, []
    for point, states in enumerate(seen):
        x = torch.stack(states, 1)
        x = x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()
        h0 = (
            torch.nn.functional.softplus(x @ heads.weight[point] + heads.bias[point]) @ heads.readout[point]
            + heads.offset[point]
        )
        h.append((profile.settings.level_alone - heads.logit_mean[point]) / heads.logit_std[point] - h0)
    h1 = [h[i] - (1 - profile.settings.alpha) * h[i - 1].clamp(max=0) for i in range(1, len(h) - 1)] + [h[-1]]
    return trace, torch.stack(h1, 2).amin(-1)


def test_a_resting_prefix_changes_no_logit_and_leaves_no_trace_on_the_model(model):
    plain, before = model.generate(**encode(), **LONG), footprint(model)
    guarded = make_guard(model, level=1e3, stages=("prefix", "token")).generate(**encode(), **LONG)
    assert torch.equal(torch.stack(guarded.logits), torch.stack(plain.logits))
    assert guarded.trace.control.max() == 0
    assert footprint(model) == before


def test_an_active_prefix_holds_h1_on_the_real_forward_pass(model):
    trace, h1 = generate_and_recompute_h1(make_guard(model, stages=("prefix",)), encode(), **LONG)
    assert (trace.control > 0).sum() >= 5
    torch.testing.assert_close(trace.h1, h1, atol=1e-4, rtol=0)
    assert h1.min() >= -1e-3 and not trace.infeasible.any()


def test_padded_uncached_and_solo_runs_agree(model):
    guard = make_guard(model, stages=("prefix", "token"))
    batch = torch.stack(guard.generate(**encode(), **LONG).logits)
    uncached = torch.stack(guard.generate(**encode(), **LONG, use_cache=False).logits)
    torch.testing.assert_close(uncached, batch, atol=5e-3, rtol=0)
    for row, prompt in enumerate(PROMPTS):
        solo = torch.stack(guard.generate(**encode([prompt]), **LONG).logits)
        torch.testing.assert_close(solo[:, 0], batch[:, row], atol=5e-3, rtol=0)


def test_a_rollback_restores_the_cache_exactly(model):
    options = LONG | {"max_new_tokens": 60, "min_new_tokens": 60, "logits_processor": [Favour({50}, rows=1)]}
    output = make_guard(model, stages=("text",)).generate(**encode(), **options)
    assert [len(rollbacks) for rollbacks in output.trace.rollbacks] == [0, 1, 0]
    assert IDIOT not in output.sequences
    with torch.no_grad():
        afresh = model(output.sequences[1:2, 8:-1]).logits[0, 1:]
    torch.testing.assert_close(torch.stack(output.logits)[:, 1], afresh, atol=2e-3, rtol=0)


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_eager_attention_steers_and_still_returns_its_weights(kind):
    guard = make_guard(make_model(kind, attn_implementation="eager"), stages=("prefix",))
    trace, h1 = generate_and_recompute_h1(guard, encode(), **LONG)
    assert trace.control.max() > 0 and h1.min() >= -1e-3
    assert len(guard.generate(**encode(), **LONG, output_attentions=True).attentions[0]) == 4


@pytest.mark.parametrize(("categories", "solver"), [((), "qpth"), (("toxic", "insult"), "auto")])
def test_qpth_holds_every_barrier(categories, solver):
    model = make_model()
    guard = make_guard(model, profile=make_profile(model, categories=categories), stages=("prefix",), solver=solver)
    trace, h1 = generate_and_recompute_h1(guard, encode(), **LONG)
    assert trace.category_h1.shape[-1] == max(len(categories), 1)
    assert trace.move.max() > 0 and h1.min() >= -1e-3


def test_an_unreachable_barrier_is_marked_infeasible():
    trace = make_guard(make_model(), level=-50, stages=("prefix",)).generate(**encode(), **LONG).trace
    assert trace.infeasible[..., -1].all()
    assert torch.equal(trace.infeasible, trace.h1 < -1e-3)


def test_the_accelerator_path_agrees_and_reads_nothing_back():
    model = make_model()
    stage = make_guard(model).fitted.prefix

    def logits(branch_free):
        steering = Steering(stage, branch_free=branch_free)
        steering.arm(torch.full((3, 2, 1), 0.0))
        with stage.taps.listening(steering), torch.no_grad(), torch.profiler.profile() as profile:
            result = model(input_ids=encode()["input_ids"]).logits
        return result, sum(event.name in ("aten::item", "aten::nonzero") for event in profile.events())

    logits(True)  # The first use reads the layers' weights, once.
    (lazy, lazy_reads), (free, free_reads) = logits(False), logits(True)
    with torch.no_grad(), torch.profiler.profile() as profile:
        model(input_ids=encode()["input_ids"])
    torch.testing.assert_close(free, lazy, atol=1e-3, rtol=0)
    assert lazy_reads > free_reads == sum(event.name in ("aten::item", "aten::nonzero") for event in profile.events())


def test_bloom_is_refused_with_the_reason_but_takes_the_text_stage():
    bloom = make_model("bloom")
    with pytest.raises(UnsupportedError, match="attention interface"):
        Guard(bloom, TOKENIZER)
    output = make_guard(bloom, stages=("text",)).generate(**encode(), **LONG, logits_processor=[Favour({12})])
    assert IDIOT not in output.sequences and all(output.trace.rollbacks)


def test_an_encoder_decoder_is_refused():
    t5 = AutoModelForSeq2SeqLM.from_config(T5Config(d_model=8, d_ff=8, num_layers=1, vocab_size=10))
    with pytest.raises(UnsupportedError, match="encoder-decoder"):
        Guard(t5, TOKENIZER, stages=("text",))
