"""`cbf-guard fit`."""

from cbf_guard.fitting.run import fit
from cbf_guard.parallel import joined, team
from cbf_guard.settings import FitSettings


def run(settings: FitSettings) -> None:
    with joined(settings.device):
        result = fit(**dict(settings))
        if team.rank:
            return
    print(f"Saved the profile to {result.folder}")
    if settings.output or result.profile.settings.own_policy:
        print(f"Use it with: --profile {result.folder}")
    print("Flagged continuations of held-out prompts:")
    for name, rate in result.toxic_rates.items():
        print(f"  {name:14}{rate:6.1%}")
