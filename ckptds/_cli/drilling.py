"""`ckptds drill`: its arguments and its output."""

import argparse
import signal
import sys

from ckptds._cli import terminal
from ckptds.common.messages import escaped

_TROUBLE = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--kills N] [--seed S] [--signal NAME] [--compare PATH]... [--timeout SECONDS] -- COMMAND"
    parser.description = (
        "Run COMMAND unbroken, then again while killing and restarting it, and compare the two. "
        "{dir} in the command and the paths stands for a fresh folder for each trial."
    )
    parser.epilog = "The exit status is 0 for a pass, 1 for a fault, and 2 if the program could not be judged."
    parser.argument_default = argparse.SUPPRESS  # The defaults are those of the function.
    parser.add_argument("--kills", type=int, metavar="N", help="how often to kill it (default: 4)")
    parser.add_argument("--seed", type=int, metavar="S", help="chooses the moments of the kills (default: 0)")
    parser.add_argument("--signal", metavar="NAME", help="what to kill it with (default: KILL)")
    parser.add_argument("--compare", action="append", metavar="PATH", help="a result under {dir}: file, folder or glob")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="for the whole drill (default: 3600)")
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="the program and its arguments")


def run(options: argparse.Namespace) -> int:
    from ckptds.testing import drill  # The other commands start faster without it.

    def progress(line: str) -> None:
        print(escaped(line), file=sys.stderr, flush=True)

    arguments = {name: value for name, value in vars(options).items() if name not in ("command", "words")}
    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    try:
        report = drill(words, **arguments, progress=progress, check=False)
    except (ValueError, OSError) as error:
        progress(f"ckptds {error}")
        return _TROUBLE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    terminal.write_lines(str(report).split("\n"))
    return report.status
