"""The adapting fuzzer's long run. It prints the shortest few histories for each kind of fault.

python -m tests.adapting [--histories 5000] [--seed 0] [--release | --files]
"""

import argparse
import logging
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from tests.adapting.growing import history
from tests.adapting.judging import Fault, check
from tests.oracle import trees


def on_the_release(arguments):
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(Path(__file__).parent, trees.release(Path(scratch)) / "tests" / "adapting")
        return subprocess.run([sys.executable, "-m", "tests.adapting", *arguments], cwd=scratch).returncode


def play(name, options):
    if options.files:
        from tests.adapting import changing_files  # The first release cannot import it.

        return changing_files.check(name)
    drawn = history(name)
    return check(drawn) if re.search(options.matching, drawn.fullest_code) else []


def main():
    parser = argparse.ArgumentParser(description="Play random histories of deliberate changes.", allow_abbrev=False)
    parser.add_argument("--histories", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show", type=int, default=3, help="how many histories to print for each kind of fault")
    parser.add_argument("--replay", nargs="+", metavar="NAME", help="play only these histories, such as 0.17")
    parser.add_argument("--matching", default="", metavar="REGEX", help="pass over histories whose code lacks this")
    parser.add_argument("--release", action="store_true", help="run on release 0.1.0, not on the working tree")
    parser.add_argument("--files", action="store_true", help="change the files, and not the recipe")
    options = parser.parse_args()
    if options.release:
        return on_the_release([each for each in sys.argv[1:] if each != "--release"])
    logging.disable()
    outcomes, faults = Counter(), defaultdict(list)
    for name in options.replay or (f"{options.seed}.{number}" for number in range(options.histories)):
        try:
            outcomes.update(play(name, options))
        except Fault as fault:
            faults[fault.kind].append(f"{fault.__notes__[0]}\n{fault}\n")
    for kind, stories in sorted(faults.items()):
        print(f"== {kind}: {len(stories)} histories\n", *sorted(stories, key=len)[: options.show], sep="\n")
    print(f"{sum(map(len, faults.values()))} histories failed. Changes in the others: {dict(outcomes)}")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
