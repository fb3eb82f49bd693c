"""The command line's flags, one for each setting."""

from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, Literal, NamedTuple, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from cbf_guard.errors import InputError
from cbf_guard.settings import Checked, EvalSettings, ExplainSettings, FitSettings, GenerateSettings, OdeSettings


class Command(NamedTuple):
    module: str
    settings: type[Checked]


COMMANDS = {
    "generate": Command("generate", GenerateSettings),
    "fit": Command("fit", FitSettings),
    "eval": Command("evaluate", EvalSettings),
    "explain": Command("explain", ExplainSettings),
    "ode": Command("ode", OdeSettings),
}


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def _add_flag(parser: ArgumentParser, name: str, field: FieldInfo) -> None:
    notes = [field.description] if field.description else []
    if choices := _choices(field.annotation):
        notes.append(f"from {', '.join(choices)}")
    if not field.is_required() and field.default not in (None, []) and field.default is not False:
        notes.append(
            f"default: {','.join(field.default) if isinstance(field.default, list | tuple) else field.default}"
        )
    flag, text = f"--{name.replace('_', '-')}", "; ".join(notes)
    if name == "prompt":
        parser.add_argument(name, nargs="?", help=text)
    elif field.annotation is bool:
        parser.add_argument(flag, action=BooleanOptionalAction, help=text)
    elif get_origin(field.annotation) is list:
        parser.add_argument(flag, action="extend", nargs="+", help=text)
    else:
        parser.add_argument(flag, help=text)


def parse(argv: Sequence[str] | None) -> tuple[str, Any]:
    """The command's name and its checked settings."""
    parser = _Parser(prog="cbf-guard", description="Keeps a language model from writing toxic text.")
    parser.add_argument("--version", action="version", version=version("cbf-guard"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, kind) in COMMANDS.items():
        usage = "%(prog)s [options]" + " [prompt]" * ("prompt" in kind.model_fields)
        command = commands.add_parser(
            name, help=kind.__doc__, description=kind.__doc__, usage=usage, argument_default=SUPPRESS
        )
        command.add_argument("--config", help="a YAML file with these options as keys, such as top_p; flags win")
        # A command's own settings are declared last, and matter most.
        for setting in dict.fromkeys([*kind.__annotations__, *kind.model_fields]):
            _add_flag(command, setting, kind.model_fields[setting])
    flags = vars(parser.parse_args(argv))
    name = flags.pop("command")
    return name, COMMANDS[name].settings.build(flags.pop("config", None), **flags)
