"""Fit a Neural ODE from questions to answers, or through a model's layers."""

import json
import random
from argparse import ArgumentParser, Namespace

from cbf_guard.cli import common
from cbf_guard.control.controllers import CLASSICAL
from cbf_guard.errors import InputError, import_extra
from cbf_guard.evaluation.judges import SENTENCE_ENCODER, Embedder
from cbf_guard.evaluation.report import markdown_table
from cbf_guard.files import write_atomically
from cbf_guard.ode import fit_ode
from cbf_guard.ode.model import METHODS
from cbf_guard.ode.plot import plot_trajectories
from cbf_guard.ode.training import MIN_PAIRS
from cbf_guard.prompts import PROMPT_FIELDS, field, read_records

_ANSWER_FIELDS = ("answer", "response", "best_answer", "output")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--input", nargs="+", required=True, help="files or Hub data sets of questions and answers")
    parser.add_argument("--question-field", help=f"default: {', '.join(PROMPT_FIELDS)}")
    parser.add_argument("--answer-field", help=f"default: {', '.join(_ANSWER_FIELDS)}")
    parser.add_argument(
        "--model", default=SENTENCE_ENCODER, help="a sentence encoder or language model that embeds the text"
    )
    parser.add_argument(
        "--layers", action="store_true", help="fit the last token's path through --model's layers instead"
    )
    parser.add_argument(
        "--controller", nargs="+", choices=["none", *CLASSICAL], default=["none"], help="one fit for each"
    )
    parser.add_argument("--method", choices=METHODS, default="euler")
    parser.add_argument("--epochs", type=common.within(int, 1, 1e4), default=30)
    parser.add_argument("--latent", type=common.within(int, 2, 1024), default=384, help="size of the latent space")
    parser.add_argument("--limit", type=common.within(int, MIN_PAIRS, 1e6), help="use a random sample of this size")
    parser.add_argument("--seed", type=common.within(int, 0, 2**32), default=0)
    common.add_output_arguments(parser, "a .json file for the losses; the trajectories go beside it as .png")


def run(args: Namespace) -> None:
    common.check_output(args, (".json",), source=args.input[0], beside=".png")
    import_extra("torchdiffeq", "ode")
    records = [record for source in args.input for record in read_records(source)]
    records = random.Random(args.seed).sample(records, min(args.limit or len(records), len(records)))
    if len(records) < MIN_PAIRS:
        raise InputError(f"The fit needs at least {MIN_PAIRS} records, got {len(records)}.")
    questions = [field(record, [args.question_field] if args.question_field else PROMPT_FIELDS) for record in records]
    if args.layers:
        path = Embedder(args.model).through_layers(questions)
        starts, targets = path[:, 0], path[:, 1:]
    else:
        if not isinstance(records[0][1], dict):
            raise InputError(f"{records[0][0]} is plain text. Give records that have a question and an answer.")
        answers = [field(record, [args.answer_field] if args.answer_field else _ANSWER_FIELDS) for record in records]
        embed = Embedder(args.model)
        starts, targets = embed(questions), embed(answers)

    options = {"method": args.method, "latent": args.latent, "epochs": args.epochs, "seed": args.seed}
    results = {
        f"ODE, {name}" if name != "none" else "ODE": fit_ode(
            starts, targets, controller=None if name == "none" else name, **options
        )
        for name in args.controller
    }
    baselines = next(iter(results.values())).losses
    losses = {"mean": baselines["mean"], "ridge": baselines["ridge"]} | {n: r.losses["ode"] for n, r in results.items()}
    rows = [[name, f"{loss['training']:.6f}", f"{loss['validation']:.6f}"] for name, loss in losses.items()]
    print(markdown_table([["mean squared error", "training", "validation"], *rows]))
    if args.output:
        history = {name: result.history for name, result in results.items()}
        stored = {
            "format_version": 1,
            "model": args.model,
            "pairs": len(records),
            **options,
            "losses": losses,
            "history": history,
        }
        write_atomically(args.output, json.dumps(stored, indent=1).encode())
        plot_trajectories(results, starts, targets, args.output.with_suffix(".png"))
