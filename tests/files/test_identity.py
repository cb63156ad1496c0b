import pytest

import ckptds
from ckptds import Dataset
from ckptds.files.identity import MOST_FILES, identify_files
from ckptds.kernel.context import Context, Resources, Restore
from tests.files.formats import PARQUET, STREAMS, state_at, suffix_of
from tests.helpers import restored


@pytest.mark.parametrize("size", [1, 70_000, 2**20])
def test_any_byte_of_a_small_file_counts(size, write):
    contents = [b"a" * size] + [b"a" * at + b"b" + b"a" * (size - at - 1) for at in {0, size * 3 // 7, size - 1}]
    assert len({identify_files([str(write(data))])["content"] for data in contents}) == len(contents)


def test_a_large_file_is_sampled_at_both_ends(write, reads):
    data = b"a" * 5_000_000
    found = {identify_files([str(write(each))])["content"] for each in (data, b"b" + data[1:], data[:-1] + b"b")}
    assert len(found) == 3
    assert sum(reads) == 3 * 128 * 1024


def test_a_huge_list_opens_a_bounded_number_of_files(write, reads):
    assert identify_files([str(write("a"))] * 50_000)["files"] == 50_000
    assert len(reads) == MOST_FILES


def test_the_open_file_is_checked_even_if_the_identity_leaves_it_out(write):
    paths = [write("a\n", "same")] * (3 * MOST_FILES)
    paths[1] = write("one\ntwo\n", "open")
    dataset, identity = ckptds.read_lines(paths), identify_files(list(map(str, paths)))
    state = state_at(dataset, 2)
    write("eno\ntwo\n", "open")
    assert identify_files(list(map(str, paths))) == identity
    with pytest.raises(ckptds.MismatchError, match="stood inside 'open'"):
        restored(dataset, state)


def test_an_edit_to_a_listed_file_that_is_not_open_yet_is_refused(write, tmp_path):
    for name in "abc":
        write("1\n2\n", name)
    dataset = Dataset.list_files(tmp_path / "*").flat_map(ckptds.read_lines)
    state = state_at(dataset, 1)
    write("1\n3\n", "c")
    with pytest.raises(ckptds.MismatchError, match="list_files"):
        restored(dataset, state)


def test_saving_reads_nothing(write, reads):
    iterator = iter(ckptds.read_lines(write("a\nb\n")))
    next(iterator)
    reads.clear()
    iterator.save_state()
    assert reads == []


@pytest.mark.parametrize("form", [*STREAMS, PARQUET], ids=suffix_of)
def test_an_impossible_position_fails_when_the_cursor_opens(form, tmp_path):
    pattern, _ = form.shards(tmp_path)
    stage, ctx = form.read(pattern)._stage, Context(Resources(), None, Restore())
    cursor = stage.open(ctx, None)
    cursor.advance(2)
    good = cursor.snapshot()
    changes = [(0, 2), (0, 4), (0, 10**30), (1, "other"), (2, 10**6), (2, 10**30), (-1, b""), (-1, None), (-1, b"x")]
    if form is not PARQUET:
        changes += [(2, 0), (3, 10**6)]
    if form.suffix not in (".parquet", ".json", ".sized"):  # These have no sign of where a record ends.
        changes += [(2, good[2] + 2), (2, good[2] - 1)]
    for field, value in changes:
        bad = list(good)
        bad[field] = value
        with pytest.raises(ckptds.CheckpointError):
            stage.open(ctx, tuple(bad))


@pytest.mark.parametrize("count", [1, 3, 100])
@pytest.mark.parametrize("text", ["x\n", "longer\n"])
def test_the_one_file_that_was_edited_is_named(count, text, write, tmp_path):
    for number in range(count):
        write("a\n", f"{number:03}")
    state = state_at(ckptds.read_lines(tmp_path / "*"), 0)
    edited = write(text, f"{count * 2 // 3:03}")
    with pytest.raises(ckptds.MismatchError, match=f"reads {edited}, whose content has changed"):
        restored(ckptds.read_lines(tmp_path / "*"), state)


def test_of_several_edited_files_none_is_blamed_alone(write, tmp_path):
    for name in "abc":
        write("a\n", name)
    state = state_at(ckptds.read_lines(tmp_path / "*"), 0)
    write("b\n", "a"), write("b\n", "c")
    with pytest.raises(ckptds.MismatchError, match="reads files whose content has changed"):
        restored(ckptds.read_lines(tmp_path / "*"), state)


def test_a_later_cycle_of_inner_datasets_looks_at_the_files_again(write, tmp_path):
    def arriving(number):
        write(str(number), f"{number}.txt")
        return ckptds.read_lines(tmp_path / "*.txt")

    assert "".join(Dataset.range(3).flat_map(arriving)) == "0" + "01" + "012"
