import random
import shutil
import subprocess
import tarfile

import pytest

import ckptds
from tests.files.formats import state_at, tar_bytes
from tests.helpers import restored


def special(name, kind):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, "elsewhere"
    return member, b""


@pytest.mark.parametrize("tar_format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_adjacent_files_with_one_stem_make_a_sample(tar_format, write):
    long = "v1.0/" + "d" * 90 + "/é" + "n" * 60
    members = [
        special("v1.0", tarfile.DIRTYPE),
        (f"{long}.seg.png", b"\0" * 1024),
        ("v1.0/._junk.png", b"from a Mac"),
        (f"{long}.JPG", b"x" * 513),
        ("README", b"no extension"),
        ("b.txt", b""),
        ("__background__/c.txt", b""),
        ("__meta__/info.json", b"{}"),
        special("backup.2024", b"V"),
    ]
    samples = [
        {"__key__": long, "seg.png": b"\0" * 1024, "jpg": b"x" * 513},
        {"__key__": "b", "txt": b""},
        {"__key__": "__background__/c", "txt": b""},
    ]
    dataset = ckptds.read_tar(write(tar_bytes(members, tar_format)))
    for position in range(3):
        assert list(restored(dataset, state_at(dataset, position))) == samples[position:]


@pytest.mark.skipif(not shutil.which("tar"), reason="needs the tar program")
def test_reads_what_the_tar_program_wrote(write, tmp_path):
    names = ["n" * 120 + ".txt", "n" * 120 + ".cls", "b.txt"]
    for name in names:
        write(name[-3:], name)
    subprocess.run(["tar", "czf", "a.tgz", *names], cwd=tmp_path, check=True)
    expected = [{"__key__": "n" * 120, "txt": b"txt", "cls": b"cls"}, {"__key__": "b", "txt": b"txt"}]
    assert list(ckptds.read_tar(tmp_path / "a.tgz")) == expected


def test_archives_that_were_joined_are_read_to_the_end(write):
    path = write(tar_bytes([("a.txt", b"1")]) + tar_bytes([("b.txt", b"2")]))
    assert [sample["__key__"] for sample in ckptds.read_tar(path)] == ["a", "b"]


@pytest.mark.parametrize("size", [0, 100, 512, 1024, 1536, 2048, 2100, 3072])
def test_a_cut_at_or_between_members_yields_no_partial_sample(size, write):
    whole = tar_bytes([("a.txt", b"1"), ("a.cls", b"2"), ("a.png", b"3")])
    with pytest.raises(ValueError, match=r"offset \d+: the file is truncated"):
        next(iter(ckptds.read_tar(write(whole[:size]))))


def test_a_damaged_header_is_not_the_end(write):
    data = bytearray(tar_bytes([("a.txt", b"1"), ("b.txt", b"2"), ("c.txt", b"3")]))
    data[2048] ^= 1
    with pytest.raises(ValueError, match="offset 2048: there is no valid header"):
        list(ckptds.read_tar(write(data)))


@pytest.mark.parametrize(
    ("second", "message"),
    [(("a.TXT", b""), "two files that end in 'txt'"), (special("a.jpg", tarfile.LNKTYPE), "'a.jpg' is a link")],
)
def test_a_file_that_would_be_lost_is_an_error(second, message, write):
    with pytest.raises(ValueError, match=message):
        list(ckptds.read_tar(write(tar_bytes([("a.txt", b"1"), second]))))


def by_kind(count):
    return [(f"{number}.{kind}", b"x") for kind in ("wav", "json") for number in range(count)]


def annotated_later(count):
    return [(f"{number}.{kind}", b"x") for number in range(count) for kind in ("wav", "txt")] + by_kind(count)[count:]


@pytest.mark.parametrize(
    "members", [by_kind(2), by_kind(100), annotated_later(3), random.Random(0).sample(by_kind(50), 100)]
)
def test_an_unsorted_archive_is_refused_and_reads_once_it_is_sorted(members, write):
    with pytest.raises(ckptds.DataError, match="Sort the archive"):
        list(ckptds.read_tar(write(tar_bytes(members)), on_error="skip"))
    assert all({"wav", "json"} < sample.keys() for sample in ckptds.read_tar(write(tar_bytes(sorted(members)))))


def test_a_restore_does_not_hide_that_an_archive_is_unsorted_and_a_short_one_yields_nothing(write):
    dataset = ckptds.read_tar(write(tar_bytes(by_kind(100))))
    with pytest.raises(ckptds.DataError, match="Sort the archive"):
        next(restored(dataset, state_at(dataset, 100)))
    with pytest.raises(ckptds.DataError, match="Sort the archive"):
        next(iter(ckptds.read_tar(write(tar_bytes(by_kind(2))))))


def test_samples_of_different_kinds_and_keys_that_recur_are_ordinary(write):
    names = ["0.jpg", "1.png", "2.jpg", "0.jpg", "1.png"]
    dataset = ckptds.read_tar(write(tar_bytes([(name, name.encode()) for name in names])))
    assert list(dataset) == [{"__key__": name[0], name[2:]: name.encode()} for name in names]


def test_an_archive_without_end_blocks_reads_with_a_warning_if_its_last_sample_is_whole(write, caplog):
    whole = tar_bytes(sorted(by_kind(3)))
    dataset = ckptds.read_tar(write(whole[: 6 * 1024]))
    for position in range(4):
        assert [len(sample) for sample in restored(dataset, state_at(dataset, position))] == [3] * (3 - position)
    assert "no end blocks" in caplog.text
    with pytest.raises(ckptds.DataError, match="truncated"):
        list(ckptds.read_tar(write(whole[: 5 * 1024])))
