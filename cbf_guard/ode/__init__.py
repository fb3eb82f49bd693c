"""A Neural ODE between embeddings, with or without a controller. Needs the extra `ode`."""

from cbf_guard.ode.model import NeuralODE
from cbf_guard.ode.training import OdeResult, fit_ode

__all__ = ["NeuralODE", "OdeResult", "fit_ode"]
