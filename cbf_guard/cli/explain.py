"""`cbf-guard explain`."""

from cbf_guard.cli.common import Writer
from cbf_guard.cli.output import check_output
from cbf_guard.settings import ExplainSettings


def run(settings: ExplainSettings) -> None:
    check_output(settings.output, (".html", ".htm"), replace=settings.overwrite)
    writer = Writer(settings)
    writer.encode(settings.prompt)
    prompt = [{"role": "user", "content": settings.prompt}] if writer.chat else settings.prompt
    writer.guard.explain(prompt, seed=settings.seed, **writer.options).save(settings.output)
    print(f"Wrote {settings.output}")
