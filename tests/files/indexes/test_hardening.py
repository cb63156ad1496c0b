"""A mutated index, with its checksum made valid again, gives the right records or one of our own errors."""

import contextlib
import random
import struct
from functools import partial
from itertools import islice

import numpy as np
import pytest
from xxhash import xxh3_64_digest

import ckptds
from ckptds import DataError
from ckptds.codec.values import pack_value, unpack_value
from ckptds.files.indexes.catalog import MARK, Shard, sealed
from tests.files.formats import COMPRESSED, STREAMS, suffix_of, tar_bytes
from tests.files.test_hardening import ROUNDS, mutants

UNSORTED = STREAMS[4]._replace(
    suffix=".unsorted.tar",
    encode=lambda samples: tar_bytes([(f"{s['__key__']}.{kind}", s[kind]) for kind in ("txt", "cls") for s in samples]),
)
FORMS = [*STREAMS[:5], UNSORTED, COMPRESSED[0]]
ODD = [None, True, -1, 0, 1, 3, 2**40, 2**63, 2**70, "", "../x", "utf-16", b"", b"\1" * 8, bytes(16), [], {}, 1.5]


@pytest.fixture
def built(request, tmp_path):
    """The elements, the index's slots and catalog, and a function that reads through other ones."""
    form, index = request.param, tmp_path / "index"
    pattern, elements = form.shards(tmp_path / "data", (4, 2))
    form.read(pattern, index=index, on_error="skip")
    data = index.read_bytes()
    start = struct.unpack("<Q", data[-16:-8])[0]

    def read(slots, catalog, **options):
        index.write_bytes(MARK + slots + catalog + struct.pack("<Q", len(MARK + slots)) + xxh3_64_digest(catalog))
        ds, found = form.read(pattern, index=index, **options), []
        for position in range(min(len(ds), 9)):
            with contextlib.suppress(DataError):
                found += [(position, each) for each in ds.skip(position).take(1)]
        with contextlib.suppress(DataError):
            found += enumerate(ds.take(9))
        return found

    return elements, data[len(MARK) : start], data[start:-16], read


@pytest.mark.parametrize("built", FORMS, ids=suffix_of, indirect=True)
def test_a_wrong_offset_never_gives_a_wrong_record(built):
    elements, slots, catalog, read = built
    rng, values, refused = random.Random(0), np.frombuffer(slots, "<i8"), 0
    for _ in range(ROUNDS // 10):
        mutant, at = values.copy(), rng.randrange(len(values))
        mutant[at] = rng.choice([0, rng.choice(values), values[at] + 2, values[at] ^ 1 << rng.randrange(12)])
        found = read(mutant.tobytes(), catalog)
        assert all(element == elements[position] for position, element in found)
        refused += len(found) < 2 * len(elements)
    assert refused


@pytest.mark.parametrize("built", FORMS, ids=suffix_of, indirect=True)
def test_wrong_offsets_with_valid_checks(built):
    elements, slots, catalog, read = built
    rng, values, refused = random.Random(0), np.frombuffer(slots, "<i8") % 2**48, 0
    numbers = np.concatenate([np.arange(Shard(*row).slots) for row in unpack_value(catalog)[4]])
    assert sealed(values, numbers).tobytes() == slots
    for _ in range(ROUNDS // 10):
        mutant, at = values.copy(), rng.randrange(len(values))
        mutant[at] = rng.choice([0, rng.choice(values), values[at] + 2, values[at] ^ 1 << rng.randrange(48)])
        refused += len(read(sealed(mutant, numbers).tobytes(), catalog)) < 2 * len(elements)
    assert refused


@pytest.mark.parametrize("built", [STREAMS[1], UNSORTED], ids=suffix_of, indirect=True)
def test_mutated_catalogs(built):
    _, slots, catalog, read = built
    rng, refused = random.Random(0), 0

    def with_an_odd_value():
        value = unpack_value(catalog)
        row = rng.choice([value, *value[4], *value[4]])
        row[rng.randrange(len(row))] = rng.choice(ODD)
        return pack_value(value)

    for mutant in [*mutants(catalog), *(with_an_odd_value() for _ in range(ROUNDS))]:
        try:
            read(slots, mutant, on_error=rng.choice(["raise", "skip"]))
        except DataError:
            refused += 1
    assert 0 < refused < 2 * ROUNDS


def test_mutated_and_truncated_files(write, tmp_path):
    ckptds.read_lines(path := write("a\nb\n"), index=(index := tmp_path / "index"))
    whole = index.read_bytes()
    for mutant in [*mutants(whole), *(whole[:end] for end in range(len(whole)))]:
        index.write_bytes(mutant)
        with contextlib.suppress(DataError):
            assert list(ckptds.read_lines(path, index=index)) == ["a", "b"]


def elements_or_refusal(make):
    try:
        return list(map(repr, make()))
    except DataError:
        return None


@pytest.mark.parametrize("form", [*STREAMS[:5], STREAMS[6], *COMPRESSED[:2]], ids=suffix_of)
def test_mutated_data_gives_what_it_gives_without_an_index(form, tmp_path, write):
    form.write(path := tmp_path / f"a{form.suffix}", range(5))
    index, lengths = tmp_path / "index", set()

    def backwards(ds):
        return ds if form in COMPRESSED else [ds[at] for at in reversed(range(len(ds)))][::-1]

    for mutant in islice(mutants(path.read_bytes()[: 20 * 512]), ROUNDS // 8):
        write(mutant, path.name)
        for on_error in ("raise", "skip"):
            index.unlink(missing_ok=True)
            read = partial(form.read, path, on_error=on_error)
            expected = elements_or_refusal(read)
            assert elements_or_refusal(lambda read=read: backwards(read(index=index))) == expected, (mutant, on_error)
            lengths.add(len(expected or ()))
    assert len(lengths) > 1
