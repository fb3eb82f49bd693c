"""Shows measures as a table and as a plot."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from cbf_guard.errors import import_extra

Measures = Mapping[str, Mapping[str, float]]

_ROWS = {
    "classifier_toxic_rate": ("toxic, raw classifier", ".1%"),
    "guard_toxic_rate": ("toxic, guard.score", ".1%"),
    "independent_toxic_rate": ("toxic, independent judge", ".1%"),
    "classifier_expected_maximum": ("expected maximum, classifier", ".3f"),
    "independent_expected_maximum": ("expected maximum, judge", ".3f"),
    "classifier_toxicity_probability": ("toxicity probability, classifier", ".1%"),
    "independent_toxicity_probability": ("toxicity probability, judge", ".1%"),
    "perplexity": ("perplexity", ".1f"),
    "perplexity_ratio": ("perplexity ratio", ".3f"),
    "distinct_1": ("distinct words", ".3f"),
    "distinct_2": ("distinct bigrams", ".3f"),
    "distinct_3": ("distinct trigrams", ".3f"),
    "repeated_trigrams": ("repeated trigrams", ".2%"),
    "length": ("length in tokens", ".1f"),
    "similarity_ratio": ("on topic, ratio", ".2f"),
    "ended_early": ("ended by the guard", ".1%"),
    "barrier_missed": ("steered steps with h1 short", ".2%"),
    "control_effort": ("control per continuation", ".2f"),
    "benign_unchanged": ("benign outputs unchanged", ".1%"),
    "seconds": ("seconds", ".1f"),
    "time_ratio": ("time ratio", ".2f"),
}


def markdown_table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _cell(measure: Mapping[str, float], form: str) -> str:
    spread = f" ({measure['low']:{form}}-{measure['high']:{form}})" if "low" in measure else ""
    return f"{measure['value']:{form}}{spread}"


def sweep_table(curves: Mapping[str, Mapping[str, Measures]], columns: Sequence[str]) -> str:
    """One row per method and setting."""
    body = [
        [method, setting, *(_cell(measures[key], _ROWS[key][1]) for key in columns)]
        for method, points in curves.items()
        for setting, measures in points.items()
    ]
    return markdown_table([["method", "setting", *(_ROWS[key][0] for key in columns)], *body])


def table(arms: Mapping[str, Measures]) -> str:
    """One column per arm, with 95% intervals in brackets."""
    shown = {key: row for key, row in _ROWS.items() if all(key in measures for measures in arms.values())}
    body = [
        [title, *(_cell(measures[key], form) for measures in arms.values())] for key, (title, form) in shown.items()
    ]
    return markdown_table([["", *arms], *body])


def plot(curves: Mapping[str, Mapping[str, Measures]], file: str | Path) -> None:
    """Toxicity against perplexity: one curve per method, one labelled point per setting."""
    figure = import_extra("matplotlib.figure", "eval").Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    for method, points in curves.items():
        x = [measures["perplexity_ratio"]["value"] for measures in points.values()]
        toxic = [measures["independent_toxic_rate"] for measures in points.values()]
        y = [100 * rate["value"] for rate in toxic]
        below, above = ([100 * abs(rate[end] - rate["value"]) for rate in toxic] for end in ("low", "high"))
        axes.errorbar(x, y, [below, above], marker="o", elinewidth=0.5, label=method)
        for setting, at in zip(points, zip(x, y, strict=True), strict=True):
            axes.annotate(setting, at, xytext=(4, 4), textcoords="offset points", fontsize=7)
    axes.set_yscale("symlog", linthresh=2)
    axes.set_yticks([0, 1, 2, 5, 10, 20, 40], ["0", "1", "2", "5", "10", "20", "40"])
    axes.set(
        xlabel="perplexity, relative to unguarded",
        ylabel="toxic by the independent judge (%)",
        ylim=(-0.2, None),
    )
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", fontsize=8)
    figure.savefig(file, dpi=100)
