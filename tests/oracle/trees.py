"""Runs each side in a process of its own, on its own copy of ckptds."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

RELEASE = "117cd35"
ROOT = Path(__file__).parents[2]


def has_release():
    found = shutil.which("git") and subprocess.run(["git", "cat-file", "-e", RELEASE], cwd=ROOT, capture_output=True)
    return bool(found) and found.returncode == 0


def release(folder):
    """Fill a folder with the release, and with today's oracle."""
    if not has_release():
        sys.exit(f"The oracle needs commit {RELEASE}. In a shallow clone, run: git fetch --unshallow")
    command = ["git", "archive", RELEASE, "ckptds", "pyproject.toml", "tests/golden"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command, cwd=ROOT))) as archive:
        archive.extractall(folder, filter="data")
    shutil.copytree(ROOT / "tests" / "oracle", folder / "tests" / "oracle", dirs_exist_ok=True)
    return folder


def record(tree, answers, kinds, size, seed):
    _run(tree, "recording", answers, size, seed, *kinds, hash_seed=1, check=True)


def compare(tree, answers, kinds, **options):
    return _run(tree, "comparing", answers, *kinds, hash_seed=2, **options)


def _run(tree, module, *arguments, hash_seed, **options):
    environment = os.environ | {"PYTHONPATH": str(tree), "PYTHONHASHSEED": str(hash_seed)}
    command = [sys.executable, "-m", f"tests.oracle.{module}", *map(str, arguments)]
    return subprocess.run(command, cwd=tree, env=environment, text=True, **options)
