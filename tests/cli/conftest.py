from pathlib import Path
from typing import NamedTuple

import pytest

from ckptds._cli import main


class Done(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    """Runs the command. An argument that is bytes is first written to a file: a, then b."""

    def run(*arguments):
        names = iter("ab")
        texts = []
        for argument in arguments:
            if isinstance(argument, bytes):
                Path(name := next(names)).write_bytes(argument)
                argument = name
            texts.append(str(argument))
        return Done(main(texts), *capsys.readouterr())

    return run
