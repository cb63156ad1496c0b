"""The command line: its arguments and its exit statuses."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from ckptds import __version__
from ckptds._cli import drilling, indexing, terminal
from ckptds._cli.comparing import compare, comparison_lines
from ckptds._cli.opening import BadFileError, open_path
from ckptds._cli.reporting import report_lines
from ckptds.common.messages import escaped

_SAME, _DIFFERENT, _TROUBLE = 0, 1, 2
_FILE = (
    "a state, a checkpoint file or folder (also Lightning's or Orbax's), a wrapped dataset, a tensor, a saved dataset, "
    "a cache file or an index. It may be a URL"
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(escaped(message))  # It may quote a file's name.


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="ckptds", description="Look into ckptds' files, index data, or check that a program resumes.")
    parser.add_argument("--version", action="version", version=f"ckptds {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    inspect = commands.add_parser("inspect", help="show a file's pipeline, position and arrays")
    inspect.add_argument("file", metavar="FILE", help=_FILE)
    diff = commands.add_parser(
        "diff",
        help="show how two files differ, and whether A restores into B's pipeline",
        epilog="The exit status is 0 if they are the same, 1 if they differ, and 2 if one cannot be read.",
    )
    diff.add_argument("a", metavar="A", help=_FILE)
    diff.add_argument("b", metavar="B", help="the one to compare it with")
    for command in (inspect, diff):
        command.add_argument("--json", action="store_true", help="write everything, as JSON")
    drilling.add_arguments(commands.add_parser("drill", help="kill and restart a program, and check that it resumes"))
    indexing.add_arguments(commands.add_parser("index", help="build or update the index of some raw shards"))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = _parser().parse_args(argv)
    if options.command == "drill":
        return drilling.run(options)
    if options.command == "index":
        return indexing.run(options)
    try:
        if options.command == "inspect":
            found, lines, status = open_path(options.file).description, report_lines, _SAME
        else:
            found, lines = compare(open_path(options.a), open_path(options.b)), comparison_lines
            status = _SAME if found["same"] else _DIFFERENT
    except BadFileError as error:
        print(escaped(f"ckptds: {error}"), file=sys.stderr)
        return _TROUBLE
    try:
        if options.json:
            terminal.write_json(found)
        else:
            terminal.write_lines(lines(found))
    except BrokenPipeError:
        terminal.discard_output()
    except OSError as error:
        terminal.discard_output()
        print(f"ckptds: cannot write the output: {error.strerror}", file=sys.stderr)
        return _TROUBLE
    return status
