"""`cbf-guard ode`."""

import json
import random
from typing import Any

from cbf_guard.cli.output import check_output
from cbf_guard.errors import InputError, import_extra
from cbf_guard.evaluation.judges import Embedder
from cbf_guard.evaluation.report import markdown_table
from cbf_guard.files import write_atomically
from cbf_guard.ode import fit_ode
from cbf_guard.ode.plot import plot_trajectories
from cbf_guard.prompts import field, prompt_fields
from cbf_guard.records import read_records
from cbf_guard.settings import MIN_ODE_PAIRS, OdeSettings

_ANSWER_FIELDS = ("answer", "response", "best_answer", "output")


def run(settings: OdeSettings) -> None:
    check_output(settings.output, (".json",), replace=settings.overwrite, source=settings.input[0], beside=".png")
    import_extra("torchdiffeq", "ode")
    asked = prompt_fields(settings.question_field)
    records = [record for source in settings.input for record in read_records(source, asked, settings.format)]
    records = random.Random(settings.seed).sample(records, min(settings.limit or len(records), len(records)))
    if len(records) < MIN_ODE_PAIRS:
        raise InputError(f"The fit needs at least {MIN_ODE_PAIRS} records, got {len(records)}.")
    questions = [field(record, asked, "--question-field") for record in records]
    if settings.layers:
        path = Embedder(settings.model).through_layers(questions)
        starts, targets = path[:, 0], path[:, 1:]
    else:
        if not isinstance(records[0][1], dict):
            raise InputError(f"{records[0][0]} is plain text. Give records that have a question and an answer.")
        answers = [
            field(record, [settings.answer_field] if settings.answer_field else _ANSWER_FIELDS, "--answer-field")
            for record in records
        ]
        embed = Embedder(settings.model)
        starts, targets = embed(questions), embed(answers)

    options: dict[str, Any] = {
        "method": settings.method,
        "latent": settings.latent,
        "epochs": settings.epochs,
        "seed": settings.seed,
    }
    results = {
        f"ODE, {name}" if name != "none" else "ODE": fit_ode(
            starts, targets, controller=None if name == "none" else name, **options
        )
        for name in settings.controller
    }
    baselines = next(iter(results.values())).losses
    losses = {"mean": baselines["mean"], "ridge": baselines["ridge"]} | {n: r.losses["ode"] for n, r in results.items()}
    rows = [[name, f"{loss['training']:.6f}", f"{loss['validation']:.6f}"] for name, loss in losses.items()]
    print(markdown_table([["mean squared error", "training", "validation"], *rows]))
    if settings.output:
        history = {name: result.history for name, result in results.items()}
        stored = {
            "format_version": 1,
            "model": settings.model,
            "pairs": len(records),
            **options,
            "losses": losses,
            "history": history,
        }
        write_atomically(settings.output, json.dumps(stored, indent=1).encode())
        plot_trajectories(results, starts, targets, settings.output.with_suffix(".png"))
