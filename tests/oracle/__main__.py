"""Compares the working tree with release 0.1.0, which it takes from git history.

python -m tests.oracle [--size 1] [--seed 0] [--only plain adapted ...]
"""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.oracle import trees
from tests.oracle.cases import KINDS


def main():
    parser = argparse.ArgumentParser(description="Compare the working tree with release 0.1.0.")
    parser.add_argument("--size", type=float, default=1, help="scales the number of random pipelines")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=KINDS, default=list(KINDS), metavar="KIND", help=", ".join(KINDS))
    parser.add_argument("--keep", type=Path, help="a folder that keeps the release's answers, for the next run to use")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        answers = (options.keep or Path(scratch)).resolve() / f"size-{options.size:g}-seed-{options.seed}"
        release = trees.release(answers / "release")  # Standalone states name its golden files.
        trees.record(release, answers, options.only, options.size, options.seed)
        return trees.compare(trees.ROOT, answers, options.only).returncode


if __name__ == "__main__":
    sys.exit(main())
