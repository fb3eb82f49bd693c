"""`pipeline("guarded-text-generation")`: the stock pipeline, with a score and a finish reason per result."""

import copy
from typing import Any

import torch
from transformers import AutoModelForCausalLM, TextGenerationPipeline
from transformers.pipelines import PIPELINE_REGISTRY

from cbf_guard.guard import Guard
from cbf_guard.settings import GuardSettings
from cbf_guard.trace import FINISH_REASONS, Trace


class _GuardedModel:
    """Stands in for the model during one batch, so that the model itself is never patched."""

    trace: Trace

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def __getattr__(self, name: str) -> Any:
        return getattr(self._guard.model, name)

    def generate(self, **kwargs: Any) -> Any:
        guard = self._guard
        return guard.run(guard.model.generate, kwargs, on_trace=lambda trace: setattr(self, "trace", trace))


class GuardedPipeline(TextGenerationPipeline):
    """Takes `Guard`'s keywords beside the stock ones."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = {name: kwargs.pop(name) for name in GuardSettings.model_fields if name in kwargs}
        super().__init__(*args, **kwargs)
        # Batches need a padding token, and GPT-2 has none.
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.guard = Guard(self.model, self.tokenizer, **options)

    def _forward(self, model_inputs: Any, **generate_kwargs: Any) -> Any:
        view = copy.copy(self)
        view.model = guarded = _GuardedModel(self.guard)
        outputs = TextGenerationPipeline._forward(view, model_inputs, **generate_kwargs)
        trace, shape = guarded.trace, outputs["generated_sequence"].shape[:2]
        # The stock pipeline carries tensors through to each result.
        outputs["score"] = torch.tensor(trace.scores or self.guard.score(trace.texts, trace.prompts)).view(shape)
        outputs["finish_reason"] = torch.tensor([FINISH_REASONS.index(r) for r in trace.finish_reasons]).view(shape)
        return outputs

    def postprocess(self, model_outputs: Any, **options: Any) -> Any:
        records = super().postprocess(model_outputs, **options)
        for record, score, reason in zip(
            records, model_outputs["score"][0], model_outputs["finish_reason"][0], strict=True
        ):
            record.update(score=float(score), finish_reason=FINISH_REASONS[int(reason)])
        return records


PIPELINE_REGISTRY.register_pipeline(
    "guarded-text-generation", pipeline_class=GuardedPipeline, pt_model=AutoModelForCausalLM, type="text"
)
