"""What a restore compares about a list of files: names, sizes and content, at a bounded cost.

The rule is the same for local and remote files, so that data can move between them. It is part of the state's format.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from xxhash import xxh3_64

from ckptds.core.content import evenly
from ckptds.files.paths import base_name, for_each
from ckptds.files.storage import open_stored

MOST_FILES = 1024
"""Of a longer list, this many files are opened. Every name counts."""
_MOST_SAMPLES = 16
_SAMPLE_SIZE = 8192
_WHOLE_PER_SAMPLE = 65536
"""A file is hashed whole if it has no more than this for each sample that it would get."""


def identify_files(paths: Sequence[str]) -> dict[str, Any]:
    opened = [paths[index] for index in evenly(len(paths), MOST_FILES)]
    samples = max(2, min(_MOST_SAMPLES, MOST_FILES // len(opened)))
    examined = for_each(partial(_examine, samples), opened)
    return identify_names(paths) | {
        "bytes" if len(opened) == len(paths) else "sampled_bytes": sum(size for size, _ in examined),
        "content": xxh3_64(b"".join(digest for _, digest in examined)).hexdigest(),
    }


def identify_names(paths: Sequence[str]) -> dict[str, Any]:
    if len(paths) == 1:
        return {"file": base_name(paths[0])}
    names = xxh3_64("/".join(map(base_name, paths)).encode("utf-8", "surrogatepass"))
    return {"files": len(paths), "file": base_name(paths[0]), "names": names.hexdigest()}


def _examine(samples: int, path: str) -> tuple[int, bytes]:
    with open_stored(path) as stored:
        digest = xxh3_64(seed=stored.size)
        if stored.size <= samples * _WHOLE_PER_SAMPLE:
            for offset in range(0, stored.size, stored.longest_step):
                digest.update(stored.read(offset, stored.longest_step))
        else:
            for offset in evenly(stored.size - _SAMPLE_SIZE + 1, samples):
                digest.update(stored.read(offset, _SAMPLE_SIZE))
        return stored.size, digest.digest()
