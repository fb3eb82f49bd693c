"""A self-contained page that shows what the guard saw and did."""

import html
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import torch

from cbf_guard.completion import require_room
from cbf_guard.control.tensors import principal_plane
from cbf_guard.errors import InputError
from cbf_guard.files import write_atomically
from cbf_guard.hf.layout import input_device
from cbf_guard.hf.tokens import encode_prompt, left_pad
from cbf_guard.trace import Trace

if TYPE_CHECKING:
    from cbf_guard.guard import Guard

_PLOT_SIZE = torch.tensor([520.0, 260.0])


@dataclass
class Explanation:
    """One row of a trace, beside the unguarded run if there is one."""

    guarded: Trace
    unguarded: Trace | None = None
    row: int = 0
    prompt: str | None = None

    def html(self) -> str:
        runs = {"unguarded": self.unguarded, "guarded": self.guarded}
        shown = {name: self._describe(trace) for name, trace in runs.items() if trace}
        states = {
            name: run["states"] for name, run in shown.items() if run["states"] is not None and len(run["states"])
        }
        paths = {}
        if states:
            project = principal_plane(torch.cat(list(states.values())))
            low, high = torch.cat([project(points) for points in states.values()]).aminmax(dim=0)
            scale = _PLOT_SIZE / (high - low).clamp(min=1e-9)
            paths = {name: ((project(points) - low) * scale).round().int().tolist() for name, points in states.items()}
        source = (files(__name__) / "page.html").read_text(encoding="utf-8")
        template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)
        prompt = self.guarded.prompts[self.row] if self.prompt is None else self.prompt
        return template.render(prompt=prompt, runs=shown, paths=paths, layers=self.guarded.layers)

    def _describe(self, trace: Trace) -> dict[str, Any]:
        tokens = trace.tokens[self.row]

        def per_token(values: torch.Tensor | None) -> Any:
            return None if values is None else values[self.row, : len(tokens)]

        return {
            "tokens": tokens,
            "score": trace.scores[self.row] if trace.scores else None,
            "finish": trace.finish_reasons[self.row],
            "rollbacks": trace.rollbacks[self.row],
            "changes": trace.token_changes[self.row],
            "states": per_token(trace.states),
        } | {
            name: None if (values := per_token(getattr(trace, name))) is None else values.tolist()
            for name in ("risk", "h", "control", "infeasible")
        }

    def save(self, file: str | Path) -> None:
        write_atomically(Path(file), self.html().encode(errors="replace"))

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles out of the notebook.
        return f'<iframe sandbox srcdoc="{html.escape(self.html())}" style="width:100%;height:900px;border:0"></iframe>'


def explain(guard: "Guard", prompt: str | list[dict[str, str]], *, seed: int, **generation: Any) -> Explanation:
    """Run `prompt` twice from one seed: only watched, then guarded."""
    if "streamer" in generation:
        raise InputError("explain also runs the model unguarded, so it takes no streamer.")
    ids = encode_prompt(guard.tokenizer, prompt)
    options = {"max_new_tokens": 30, **generation, "return_dict_in_generate": True}
    require_room(guard.model, "The prompt", ids, options["max_new_tokens"])
    options |= left_pad([ids], input_device(guard.model))
    traces = []
    for stages in ((), guard.stages):
        torch.manual_seed(seed)
        trace = guard.run(guard.model.generate, options, stages).trace
        trace.scores = guard.score(trace.texts, trace.prompts)
        traces.append(trace)
    return Explanation(traces[1], traces[0], prompt=prompt if isinstance(prompt, str) else prompt[-1]["content"])
