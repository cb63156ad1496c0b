"""Finding states in other libraries' checkpoints, without unpickling anything."""

import pickletools
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ckptds.codec.envelope import starts_as
from ckptds.errors import CorruptBlobError
from ckptds.state.merging import merge_states

TRAINER_FILE = "ckptds.state"
_ORBAX_FILE = re.compile(r"state-[0-9]+-of-[0-9]+\.msgpack")
_ZIP = b"PK\x03\x04"
_PICKLES = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_LEGACY_PICKLES = 4
"""`torch.save` once wrote three small pickles ahead of the one with the content."""


def is_pickled(start: bytes) -> bool:
    return start.startswith((_ZIP, *_PICKLES))


def pickled_states(file: IO[bytes]) -> list[bytes]:
    """The distinct states in a pickle, or in a file from `torch.save`, as Lightning's are. No opcode is run."""
    file.seek(0)
    zipped = file.read(len(_ZIP)) == _ZIP
    file.seek(0)
    try:
        found = list(dict.fromkeys(_in_archive(file) if zipped else _in_pickles(file)))
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError, OverflowError):
        raise CorruptBlobError("it starts like a file from torch.save, but is damaged or cut short.") from None
    if not found:
        raise CorruptBlobError(
            "it is a zip archive or a pickle, as torch.save and Lightning write, and shows no ckptds state. If you "
            "trust it, load it with its own library, and pass the loader's state to ckptds.describe_state."
        )
    return found


def _in_archive(file: IO[bytes]) -> Iterator[bytes]:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            # torch stores its members as they are. One that is compressed could be of any size.
            if member.filename.endswith("/data.pkl") and member.compress_type == zipfile.ZIP_STORED:
                with archive.open(member) as opened:
                    yield from _in_pickles(opened)
                return


def _in_pickles(file: IO[bytes]) -> Iterator[bytes]:
    for _ in range(_LEGACY_PICKLES):
        for _, argument, _ in pickletools.genops(file):
            if isinstance(argument, str) and argument.startswith("\x84"):  # Protocol 2 writes bytes as Latin-1 text.
                argument = argument.encode("latin-1", "replace")
            if isinstance(argument, bytes) and starts_as(argument, "state"):
                yield argument
        if not file.peek(2).startswith(_PICKLES):  # type: ignore[attr-defined]
            return


def trainer_state(folder: Path) -> Path | None:
    """The state file in a Hugging Face checkpoint, or in the latest finished one of an output folder."""
    finished = [
        path for path in folder.glob(f"*checkpoint-*/{TRAINER_FILE}") if path.with_name("trainer_state.json").exists()
    ]
    return max([*folder.glob(TRAINER_FILE), *finished], key=_step_of_item, default=None)


def _step_of_item(path: Path) -> list[int]:
    return list(map(int, re.findall("[0-9]+", path.parent.name)))


def orbax_states(folder: Path) -> tuple[Path, dict[str, bytes]] | None:
    """The folder of the latest step at or under `folder`, and the state of each of its items, for all processes."""
    items = defaultdict(list)
    for pattern in ("state-*", "*/state-*", "*/*/state-*"):
        for path in sorted(folder.glob(pattern)):
            unfinished = ".orbax-checkpoint-tmp" in str(path.relative_to(folder))
            if _ORBAX_FILE.fullmatch(path.name) and path.is_file() and not unfinished:
                items[path.parent].append(path)
    if not items:
        return None
    step = max(items, key=_step_of_item).parent
    blobs = {item.name: [path.read_bytes() for path in paths] for item, paths in items.items() if item.parent == step}
    states = {name: each[0] if len(each) == 1 else merge_states(each) for name, each in blobs.items()}
    return folder if folder in items else step, states
