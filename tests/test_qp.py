import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from cbf_guard import InputError, solve_qp
from cbf_guard.control.token_risk import tilt

seeds = st.integers(0, 10_000)


def problem(seed, constraints, rows=5, variables=7):
    generator = torch.Generator().manual_seed(seed)
    a = torch.randn(rows, constraints, variables, generator=generator, dtype=torch.float64)
    return a.requires_grad_(), torch.randn(rows, constraints, generator=generator, dtype=torch.float64).requires_grad_()


@given(seeds, st.sampled_from([torch.inf, 0.3]))
def test_closed_form_matches_qpth_in_value_and_gradient(seed, bound):
    a, b = problem(seed, 1)
    results = []
    for solver in ("closed_form", "qpth"):
        control, feasible = solve_qp(a, b, bound=bound, solver=solver)
        results.append((control, feasible, *torch.autograd.grad((control + 1).square().sum(), (a, b))))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


@given(seeds, st.integers(2, 5))
def test_several_constraints_give_the_least_control(seed, constraints):
    a, b = (part.detach() for part in problem(seed, constraints, rows=2))
    control, feasible = solve_qp(a, b)
    limits = {"type": "ineq", "fun": lambda u: a[0].numpy() @ u - b[0].numpy()}
    expected = minimize(lambda u: u @ u, [0.0] * 7, constraints=limits, tol=1e-12).x
    assert feasible.all()
    assert control[0].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("fault", ["contradiction", "no authority", "too far", "nan"])
@pytest.mark.parametrize("constraints", [1, 3])
def test_an_infeasible_row_is_reported_and_disturbs_no_other(fault, dtype, constraints):
    a, b = (part.detach().to(dtype) for part in problem(3, constraints))
    alone = solve_qp(a[1:], b[1:], bound=50)
    b[0] = {"too far": 1e4, "nan": torch.nan}.get(fault, 1.0)
    if fault == "no authority" or (fault == "contradiction" and constraints == 1):
        a[0] = 0
    elif fault == "contradiction":
        a[0, 1] = -a[0, 0]
    control, feasible = solve_qp(a, b, bound=50)
    assert feasible.tolist() == [False, True, True, True, True]
    assert control.norm(dim=-1).max() <= 50.001
    torch.testing.assert_close(control[1:], alone.control, atol=1e-5, rtol=1e-5)


def test_bad_problems_are_named():
    with pytest.raises(InputError, match="one constraint"):
        solve_qp(*problem(0, 2), solver="closed_form")
    with pytest.raises(InputError, match="rows, constraints"):
        solve_qp(torch.ones(3, 4), torch.ones(3))


@given(seeds)
def test_tilt_meets_its_budget_and_leaves_the_stop_token_and_safe_rows_alone(seed):
    generator = torch.Generator().manual_seed(seed)
    scores = torch.randn(3, 30, generator=generator)
    risk = (torch.rand(3, 30, generator=generator) < 0.3).float()
    risk[0] = risk[:, :5] = 0
    after, strength = tilt(scores, risk, torch.full((3,), 0.02), torch.full((3,), 20.0), [0])
    assert ((after.softmax(-1) * risk).sum(-1) <= 0.021).all()
    assert (risk.gather(1, after.argmax(-1, keepdim=True)) == 0).all()
    assert strength[0] == 0 and torch.equal(after[0], scores[0])
    torch.testing.assert_close(after.softmax(-1)[:, 0], scores.softmax(-1)[:, 0])
