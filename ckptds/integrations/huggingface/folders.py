"""A trainer's checkpoint folders: which are whole, and how one stays whole while its step is saved again."""

import json
import os
import re
import shutil
from pathlib import Path

from transformers.trainer import TRAINER_STATE_NAME

from ckptds.common.messages import log

_ASIDE = "_"
"""Leads the name of a folder that is being replaced. The trainer neither rotates nor uploads such a one."""


def last_checkpoint(output_dir: str | os.PathLike[str]) -> str | None:
    """The newest checkpoint in a trainer's `output_dir` that was written to its end, or None if there is none.

    >>> last_checkpoint("new-run") is None
    True
    """
    found = [
        (int(match[2]), not match[1], path)
        for path in Path(output_dir).glob("*checkpoint-*")
        if (match := re.fullmatch(rf"({_ASIDE})?checkpoint-(\d+)", path.name))
    ]
    for *_, folder in sorted(found, reverse=True):
        if _is_whole(folder):
            return str(folder)
        log.warning("passing over %s, which was not written to its end", folder)
    return None


def _is_whole(folder: Path) -> bool:
    try:
        json.loads((folder / TRAINER_STATE_NAME).read_bytes())  # The trainer writes it last.
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    return True


def put_aside(folder: Path) -> None:
    """Before a write. The trainer may save one step twice, and a kill would leave a torn folder that looks whole."""
    if _is_whole(folder):
        aside = folder.with_name(_ASIDE + folder.name)
        shutil.rmtree(aside, ignore_errors=True)
        folder.rename(aside)


def drop_aside(folder: Path) -> None:
    """After a write. Files that the program had added to the replaced folder go back."""
    aside = folder.with_name(_ASIDE + folder.name)
    if aside.exists() and folder.exists():
        for path in aside.iterdir():
            if not (folder / path.name).exists():
                path.rename(folder / path.name)
        shutil.rmtree(aside)


def usual_name(folder: Path) -> Path:
    return folder.with_name(folder.name.removeprefix(_ASIDE))


def mend(folder: Path) -> None:
    """After a kill between those two. The trainer's state knows the best checkpoint by its usual name."""
    aside = folder.with_name(_ASIDE + folder.name)
    if _is_whole(folder):
        drop_aside(folder)
    elif _is_whole(aside):
        shutil.rmtree(folder, ignore_errors=True)
        aside.rename(folder)
