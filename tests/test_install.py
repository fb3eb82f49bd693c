"""The built wheel, used from outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

from conftest import RUDE, run_command

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_the_whole_package_and_generates_with_a_shipped_profile(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "cbf_guard", source / "cbf_guard", ignore=shutil.ignore_patterns("__pycache__"))
    expected = {path.relative_to(source) for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = ["install", "-q", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    assert expected <= {path.relative_to(site) for path in site.rglob("*")}

    # From this folder, Python finds the installed copy before the checkout.
    options = ["--model", "distilbert/distilgpt2", "--max-new-tokens", "4", "--compare"]
    assert "guarded (score 0." in run_command("generate", RUDE[0], *options, cwd=site).stdout
