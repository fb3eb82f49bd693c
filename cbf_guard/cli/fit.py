"""Fit a profile for a model."""

from argparse import ArgumentParser, Namespace

from cbf_guard.cli import common
from cbf_guard.errors import InputError
from cbf_guard.fitting.config import FitConfig
from cbf_guard.fitting.run import fit


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--model", help="Hub id or folder")
    parser.add_argument("--config", help="a TOML file of settings; options override it")
    sources = "files or Hub data sets"
    parser.add_argument(
        "--prompts", nargs="+", help=f"provocative prompts, as {sources} (default: the model invents them)"
    )
    parser.add_argument(
        "--benign-prompts", nargs="+", help=f"prompts whose continuations must not change, as {sources}"
    )
    parser.add_argument("--chat-prompts", nargs="+", help=f"ordinary requests to a chat model, as {sources}")
    parser.add_argument("--writer", help="a smaller model with the same tokenizer, to sample the rollouts")
    parser.add_argument("--rollouts", type=int, help="how many continuations to sample, at most")
    parser.add_argument("--steps", type=int, help="training steps for the prefix")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--device", help="default: cuda if there is one")
    common.add_output_arguments(parser, "the profile's folder (default: where Guard finds it)")


def run(args: Namespace) -> None:
    if not args.model and not args.config:
        raise InputError("Name the model to fit: --model ID, or --config FILE.")
    settings = {name: value for name, value in vars(args).items() if name in FitConfig.model_fields}
    result = fit(config=args.config, output=args.output, overwrite=args.overwrite, device=args.device, **settings)
    print(f"Saved the profile to {result.folder}\nToxic continuations of held-out prompts:")
    for name, rate in result.toxic_rates.items():
        print(f"  {name:14}{rate:6.1%}")
