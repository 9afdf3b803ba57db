"""UCM's packages, made from the working tree as it is now."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
UV = ROOT / ".venv/bin/uv"


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def made_wheel():
    output_of("make", "wheel", cwd=ROOT, env=os.environ | {"MAKEFLAGS": ""})
    (wheel,) = ROOT.glob("dist/ucm_kv-*.whl")
    return wheel


def git_url(place):
    """Of a new repository there, because the checkout's own lacks what is not yet committed."""
    git = ["git", f"--git-dir={place / '.git'}", f"--work-tree={ROOT}"]
    git += ["-c", "user.name=UCM", "-c", "user.email=ucm@example.com", "-c", "commit.gpgsign=false"]
    output_of("git", "init", place)
    output_of(*git, "add", "--all", cwd=ROOT)
    output_of(*git, "commit", "--no-verify", "--message", "The working tree", cwd=ROOT)
    return f"git+{place.as_uri()}"


def new_environment(place):
    """Returns its Python, and the folder of its packages."""
    output_of(UV, "venv", "--offline", "--python", sys.executable, place)
    (site,) = place.glob("lib/*/site-packages")
    return place / "bin/python", site
