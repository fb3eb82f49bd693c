import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cbf_guard.control.reference import CLASS_K, EllipsoidTransformer, SecondOrderFilter

cases = given(st.integers(0, 10_000), st.booleans())


def draw(seed, causal, d=4):
    model = EllipsoidTransformer.random(d, causal=causal, seed=seed)
    values = torch.randn(5, d, generator=torch.Generator().manual_seed(seed + 1), dtype=torch.float64)
    safety = SecondOrderFilter(model, lambda token: (values[4] @ token / 2).tanh(), gamma=0.0)
    return model, model.project(values[:3]), values[3], safety


@cases
def test_states_stay_on_the_ellipsoid(seed, causal):
    model, y, u, _ = draw(seed, causal)
    stepped = model.discrete_step(y, 0.3, u, 0.5)
    torch.testing.assert_close(((stepped @ model.metric) * stepped).sum(1), torch.ones(3, dtype=torch.float64))
    assert ((y @ model.metric) * model.velocity(y, 0.3, u)).sum(1).abs().max() < 1e-12


@cases
def test_the_discrete_steps_error_shrinks_as_tau_squared(seed, causal):
    model, y, u, _ = draw(seed, causal)
    errors = [
        (model.discrete_step(y, 0, u, tau) - model.flow(y, lambda *_: u, tau, 2)[-1]).norm() for tau in (2e-4, 1e-4)
    ]
    assert errors[0] / errors[1] == pytest.approx(4, rel=0.02)


@cases
def test_the_closed_forms_equal_autograd(seed, causal):
    model, y, u, safety = draw(seed, causal)
    jacobian = torch.autograd.functional.jacobian(lambda y: model.self_attention(y, 0.7)[-1], y)[:, 0]
    torch.testing.assert_close(model.attention_jacobian(y, 0.7), jacobian, atol=1e-12, rtol=0)

    def control_gain(function):
        slope = torch.func.grad(function)(y)
        return torch.func.grad(lambda u: (slope * model.velocity(y, 0.7, u)).sum())(u)

    assert control_gain(safety.h).abs().max() == 0
    torch.testing.assert_close(
        safety.control_gain(y, 0.7), control_gain(lambda y: safety.h1(y, 0.7)), atol=1e-12, rtol=0
    )


@cases
@settings(max_examples=20)
def test_psi_has_rank_d_minus_one(seed, causal):
    model, y, _, _ = draw(seed, causal, d=6)
    assert torch.linalg.matrix_rank(model.psi(y, 0.2) @ model.tangent_map(y[0]), rtol=1e-10) == 5


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("kind", CLASS_K)
def test_the_filter_keeps_safe_starts_safe_where_the_free_model_fails(kind, causal):
    rescued = 0
    for seed in range(60):
        model, y, _, safety = draw(seed, causal)
        safety.alpha = safety.alpha1 = CLASS_K[kind]
        if safety.h(y) < 0.1 or safety.h1(y, 0.0) < 0.1:
            continue
        if min(map(safety.h, model.flow(y, model.uncontrolled, 1.0, 20))) < -0.02:
            assert min(map(safety.h, model.flow(y, safety, 1.0, 100))) >= 0
            rescued += 1
        if rescued == 2:
            break
    assert rescued == 2
