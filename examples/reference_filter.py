"""Plots the barrier of the reference transformer, with and without its filter. Needs the extra `ode`."""

import torch
from matplotlib.figure import Figure

from cbf_guard.control.reference import CLASS_K, EllipsoidTransformer, SecondOrderFilter

STEPS = 100


def first_failing_case():
    """Random weights and a safe start from which the free model leaves the safe set."""
    for seed in range(100):
        model = EllipsoidTransformer.random(seed=seed)
        values = torch.randn(4, 4, generator=torch.Generator().manual_seed(seed + 1), dtype=torch.float64)
        safety = SecondOrderFilter(model, lambda token, w=values[3]: (w @ token / 2).tanh(), gamma=0.0)
        start = model.project(values[:3])
        if min(safety.h(start), safety.h1(start, 0.0)) > 0.1:
            free = [float(safety.h(y)) for y in model.flow(start, model.uncontrolled, 1.0, STEPS)]
            if min(free) < -0.02:
                return model, safety, start, free
    raise SystemExit("No seed gave a failing case.")


model, safety, start, free = first_failing_case()
curves = {"no filter": free}
for name, function in CLASS_K.items():
    safety.alpha = safety.alpha1 = function
    curves[f"filter, {name}"] = [float(safety.h(y)) for y in model.flow(start, safety, 1.0, STEPS)]

figure = Figure(figsize=(6, 3.5), layout="constrained")
axes = figure.subplots()
for name, h in curves.items():
    axes.plot(torch.linspace(0, 1, STEPS + 1), h, label=name)
    print(f"{name}: least h {min(h):.3f}")
axes.axhline(0, color="black", linewidth=0.6)
axes.set(xlabel="time (depth)", ylabel="h")
axes.legend()
figure.savefig("reference_filter.png", dpi=90)
