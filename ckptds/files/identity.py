"""What a restore compares about a list of files: names, sizes and content, at a bounded cost.

An identity is a dict, and part of the state's format. Two are compared by the keys that both have, so that a list may
move between a disk and a store, which can afford different things:

    file, files, names        the base names, in order           always
    order                     where a name is missing            several files; never compared
    exclusions                a short hash of each pattern       with `exclude`; never compared
    lengths                   sums of the files' lengths         random access; never compared
    bytes, content, contents  samples of up to 1,024 files       a short list, or a local one
    sample                    samples of 8 files                 a long list
    sizes                     the size of every file             a long list that can be listed
    checksums, place          the store's checksum of every file a long list in a store; only compared in one place

`contents`, `sample`, `sizes` and `checksums` are tallies, which tell which file has changed if only one has. Format 1
has none of those, and has `content` for every list.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

from xxhash import xxh3_64, xxh3_64_hexdigest, xxh3_64_intdigest

from ckptds.common.sharing import shared
from ckptds.identity.content import content_digest, evenly
from ckptds.storage.finding import SHORT_LIST
from ckptds.storage.paths import Files
from ckptds.storage.stored import Stored
from ckptds.storage.urls import base_name, is_url, shown

MOST_FILES = 1024
"""Of a longer local list, this many files are opened. Every name counts."""
FEW_FILES = 8
MOST_SIZES = 65536
NAMES = ("file", "files", "names")
SIZES = ("bytes", "sampled_bytes", "elements")
CONTENT = (*SIZES, "content")
TALLIES = ("sizes", "contents", "sample", "checksums")
NEW_KEYS = (*TALLIES, "place", "order", "lengths", "exclusions")
_MOST_EXCLUSIONS = 1024
_MOST_SAMPLES = 16
_SAMPLE_SIZE = 8192
_WHOLE_PER_SAMPLE = 65536
"""A file is hashed whole if it has no more than this for each sample that it would get."""
_PRIME = 2**61 - 1


def identify_names(paths: Sequence[str]) -> dict[str, Any]:
    if len(paths) == 1:
        return {"file": base_name(paths[0])}
    names = list(map(base_name, paths))
    order = _tally_of(list(enumerate(map(_name_hash, names))))
    return {"files": len(paths), "file": names[0], "names": names_digest(names), "order": order}


def names_digest(names: Iterable[str]) -> str:
    return xxh3_64_hexdigest("/".join(names).encode("utf-8", "surrogatepass"))


def exclusion_hash(pattern: str) -> str:
    return f"{_name_hash(base_name(pattern)) >> 40:06x}"


def identify_exclusions(files: Files) -> dict[str, Any]:
    """It tells a later restore which of its exclusions are new."""
    hashes = sorted(map(exclusion_hash, files.request[1]))[:_MOST_EXCLUSIONS]
    return {"exclusions": " ".join(hashes)} if hashes else {}


def _name_hash(name: str) -> int:
    return xxh3_64_intdigest(name.encode("utf-8", "surrogatepass"))


def missing_name(order: Any, names: Sequence[str]) -> Iterator[int]:
    """Where one more name would have to stand among `names`, for them to have the tally `order`."""
    try:
        plain, weighted = int(order[:16], 16), int(order[16:], 16)
    except (TypeError, ValueError, LookupError):
        return
    hashes = list(map(_name_hash, names))
    missing, found = plain - sum(hashes), sum(number * each for number, each in enumerate(hashes, 1))
    for number, passed in enumerate([*hashes, 0]):
        if (found - weighted) % _PRIME == 0:
            yield number
        found += missing - passed


def identify_files(paths: Sequence[str], *, thorough: bool = False) -> dict[str, Any]:
    """With `thorough`, a long remote list is examined as a local one is, which takes thousands of requests."""
    files = paths if isinstance(paths, Files) else Files(paths)
    start_afresh(files)
    return dict(shared(("identity", files, files.access.key, thorough), partial(_identify, files, thorough)))


def start_afresh(files: Files) -> None:
    """A run that starts or is restored takes the files as they are, and holds them to that."""

    def refresh() -> Files:
        files.refresh()
        return files  # Kept with the finding, so that no other list can take its id.

    shared(("refresh", id(files)), refresh)


def _identify(files: Files, thorough: bool) -> dict[str, Any]:
    examine = cache(partial(_examine, files))
    identity, opened = identify_names(files), evenly(len(files), MOST_FILES)
    if thorough or len(files) <= SHORT_LIST or all(map(_is_on_disk, files)):
        samples = max(2, min(_MOST_SAMPLES, MOST_FILES // len(opened)))
        found = files.each(partial(examine, samples), opened)
        identity["bytes" if len(opened) == len(files) else "sampled_bytes"] = sum(size for size, _ in found)
        identity["content"] = xxh3_64_hexdigest(b"".join(digest for _, digest in found))
        if len(files) > 1:
            identity["contents"] = tally(opened, found)
    if len(files) > SHORT_LIST:
        few = [opened[index] for index in evenly(len(opened), FEW_FILES)]
        identity["sample"] = tally(few, files.each(partial(examine, 2), few))
        identity |= _from_listing(files)
    return identity


def _is_on_disk(path: str) -> bool:
    return path.startswith("file://") or not is_url(path)


def _from_listing(files: Files) -> dict[str, Any]:
    if len(files) > MOST_SIZES or (entries := files.entries()) is None:
        return {}
    numbers = range(len(files))
    found = {"sizes": tally(numbers, (entry and entry.size for entry in entries))}
    if any(entry and entry.checksum for entry in entries):
        found["checksums"] = tally(numbers, (entry and entry.checksum for entry in entries))
        found["place"] = xxh3_64_hexdigest(ascii(shown(files[0])).encode())
    return found


def sample_of(stored: Stored, samples: int = _MOST_SAMPLES) -> bytes:
    """A digest of a small file, or of even samples of a large one."""
    digest = xxh3_64(seed=stored.size)
    if stored.size <= samples * _WHOLE_PER_SAMPLE:
        blocks = stored.read_each(range(0, stored.size, stored.longest_step), stored.longest_step)
    else:
        blocks = stored.read_each(evenly(stored.size - _SAMPLE_SIZE + 1, samples), _SAMPLE_SIZE)
    for block in blocks:
        digest.update(block)
    return digest.digest()


def _examine(files: Files, samples: int, number: int) -> tuple[int, bytes]:
    def read() -> bytes:
        with files.opener.open(number, briefly=True, first=2 * _WHOLE_PER_SAMPLE) as stored:
            digest = sample_of(stored, samples)
            if len(files) == 1:  # Most likely an inner dataset, which is about to be read.
                files.opener.hand_on(number, stored)
            return digest + stored.size.to_bytes(8)

    found = files.opener.noted(number, samples, 16, read)
    return int.from_bytes(found[8:]), found[:8]


def tally(numbers: Iterable[int], values: Iterable[Any]) -> str:
    """A digest of one plain value for each of some files: the sum of their hashes, and that sum weighted by number."""
    hashes = [(n, xxh3_64_intdigest(ascii(value).encode(), n)) for n, value in zip(numbers, values, strict=True)]
    return _tally_of(hashes)


def _tally_of(hashes: list[tuple[int, int]]) -> str:
    return f"{sum(h for _, h in hashes) % _PRIME:016x}{sum(n * h for n, h in hashes) % _PRIME:016x}"


def _odd_one(old: Any, new: str, count: int) -> int | None:
    """If two tallies differ in one file, their sums differ by some d, and their weighted sums by its number times d."""
    try:
        plain, weighted = (int(new[part], 16) - int(old[part], 16) for part in (slice(16), slice(16, None)))
        number = weighted * pow(plain, -1, _PRIME) % _PRIME
    except (TypeError, ValueError, LookupError):
        return None
    return number if number < count else None


def differing_keys(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Where two identities disagree."""
    keys = [*NAMES, *(key for key in CONTENT + TALLIES if key in old and key in new)]
    if not _same(old, new, "place"):  # Another store, or another way of uploading, gives other checksums.
        keys = [key for key in keys if key != "checksums"]
    return [key for key in keys if not _same(old, new, key)]


def _same(old: Mapping[str, Any], new: Mapping[str, Any], key: str) -> bool:
    return content_digest(old.get(key)) == content_digest(new.get(key))  # A blob may hold anything there.


def edited_file(old: Mapping[str, Any], new: Mapping[str, Any]) -> int | None:
    """The number of the one file that differs between two identities of the same names, if that can be known."""
    count, keys = new.get("files", 1), differing_keys(old, new)
    if not keys or any(key in NAMES for key in keys):
        return None
    numbers = {_odd_one(old[key], new[key], count) for key in keys if key in TALLIES} if count > 1 else {0}
    return numbers.pop() if len(numbers) == 1 else None
