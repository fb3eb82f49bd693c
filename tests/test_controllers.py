import pytest
import scipy.linalg
import torch

from cbf_guard import InputError
from cbf_guard.control.controllers import LQR, MPC, ActorCritic, Plant, SlidingMode
from cbf_guard.ode import NeuralODE, fit_ode
from cbf_guard.settings import CLASSICAL


def double_integrator(drift=0.0):
    values = [[1, 0.5], [0, 1]], [[0.125], [0.5]], [0, drift], [[1, 0], [0, 1]], [[0.5]]
    return Plant(*(torch.tensor(value, dtype=torch.float64) for value in values))


def run(plant, controller, state, steps=40):
    reference, cost = torch.zeros_like(state), 0
    for _ in range(steps):
        control = controller(state, reference)
        state = plant.step(state, control)
        cost += plant.cost(state, control).mean()
    return state, cost


def test_lqr_has_the_riccati_gain():
    plant = double_integrator()
    a, b, q, r = (matrix.numpy() for matrix in (plant.a, plant.b, plant.q, plant.r))
    p = scipy.linalg.solve_discrete_are(a, b, q, r)
    assert LQR(plant).gain.numpy() == pytest.approx(scipy.linalg.solve(r + b.T @ p @ b, b.T @ p @ a))
    plant.b = plant.b * 0
    with pytest.raises(InputError, match="cannot stabilise"):
        LQR(plant)


def test_mpc_over_a_long_horizon_is_lqr_also_under_drift():
    plant, (state, reference) = double_integrator(drift=0.3), torch.randn(2, 5, 2, dtype=torch.float64)
    torch.testing.assert_close(MPC(plant, horizon=50)(state, reference), LQR(plant)(state, reference))


def test_sliding_mode_follows_its_reaching_law_and_rejects_a_disturbance():
    one = torch.ones(1, 1)
    controller = SlidingMode(
        Plant(1.2 * one, 2 * one, torch.tensor([0.4]), one, one), rate=0.2, switching=0.1, boundary=0.2
    )
    assert float(controller.plant.step(5 * one, controller(5 * one, 0 * one))) == pytest.approx(5 - 0.2 * 5 - 0.1)
    disturbed = Plant(1.2 * one, 2 * one, torch.tensor([0.45]), one, one)
    assert abs(float(run(disturbed, controller, 5 * one)[0])) < 0.2


def test_rl_comes_close_to_the_optimal_cost():
    plant, starts = double_integrator(), torch.randn(500, 2, dtype=torch.float64)
    learned = ActorCritic(plant).learn(starts, torch.zeros_like(starts), steps=400)
    assert run(plant, learned, starts)[1] < 1.1 * run(plant, LQR(plant), starts)[1]


def test_a_plant_is_identified_from_its_steps():
    plant = double_integrator(drift=0.3)
    state, control = torch.randn(50, 3, dtype=torch.float64).split([2, 1], 1)
    found = Plant.identify(state, control, plant.step(state, control), plant.q, plant.r)
    torch.testing.assert_close(found.named(), plant.named(), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("method", "error"), [("euler", 0.03), ("dopri5", 0.002)])
def test_the_solvers_integrate_a_known_field(method, error):
    model, x = NeuralODE(3, 2, method=method), torch.randn(4, 3)
    model._free = lambda t, z: -z
    start, end = model.trajectory(x, torch.tensor([0.0, 1.0])).detach()
    torch.testing.assert_close(end / start, torch.full_like(end, 0.36788), atol=error, rtol=0)


@pytest.mark.parametrize("controller", [None, *CLASSICAL])
def test_the_ode_learns_a_curved_map_that_ridge_cannot(controller):
    x = torch.randn(1500, 4)
    losses = fit_ode(x, x + x.roll(1, 1).abs(), controller=controller, epochs=15).losses
    assert losses["ode"]["validation"] < 0.7 * losses["ridge"]["validation"] < losses["mean"]["validation"]
