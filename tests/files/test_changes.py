"""Files that are repaired, excluded, deleted or added in mid-run. tests/adapting plays random histories of that."""

import os
import shutil
import warnings
from collections import Counter
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import ckptds
from ckptds import CheckpointWarning, Dataset, Loader, MismatchError, read_jsonl, read_lines
from ckptds.codec.values import pack_value, unpack_value
from ckptds.kernel.description import Scope
from ckptds.state.blob import read_state, write_state
from tests.files.formats import COMPRESSED, SAVED, TOKENS, UNCOMPRESSED, suffix_of
from tests.files.formats import plain as comparable
from tests.golden import pipelines
from tests.helpers import read, restored, state_at

FORMS = [*UNCOMPRESSED, *COMPRESSED[2:4]]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings(action="error", category=CheckpointWarning):
        yield


def put(name, numbers, time=1):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(f"{number}\n" for number in numbers))
    os.utime(name, (10**9 + time, 10**9 + time))
    return list(numbers)


def corpus(names="bdfh", size=10):
    """The first file holds 0 to 9, the next 10 to 19, and so on."""
    return [x for n, name in enumerate(names) for x in put(f"{name}.jsonl", range(size * n, size * (n + 1)))]


def one_reader(**options):
    return read_jsonl("*.jsonl", **options)


def interleaved(**options):
    return Dataset.list_files("*.jsonl", shuffle=True, **options).interleave(read_jsonl, 2)


def by_index(**options):
    ckptds.build_index(read_jsonl("*.jsonl"), "index")
    return read_jsonl("*.jsonl", index="index", **options).shuffle(seed=1)


SOURCES = [one_reader, interleaved, by_index]


def adapted(ds, blob, count=None):
    """What follows. A restore from early in that needs no `adapt`, and gives the same."""
    with restored(ds, blob, adapt=True) as it:
        first, state = list(islice(it, 2)), it.save_state()
        rest = list(islice(it, count))
    with restored(ds, state) as again:
        assert comparable(islice(again, count)) == comparable(rest)
    return first + rest


@pytest.mark.parametrize("form", FORMS, ids=suffix_of)
def test_the_open_file_can_be_excluded_while_another_arrives(form):
    b, _, d = (form.write(Path(f"{name}{form.suffix}"), range(10 * n, 10 * n + 5)) for n, name in enumerate("bcd"))
    blob = state_at(form.read("*").repeat(2), 7)
    a = form.write(Path(f"a{form.suffix}"), range(50, 53))
    following = adapted(form.read("*", exclude=f"c{form.suffix}").repeat(2), blob)
    assert comparable(following) == comparable(d + a + b + d)


@pytest.mark.parametrize("form", FORMS, ids=suffix_of)
def test_the_open_file_can_be_repaired_behind_a_buffer(form):
    path = Path(f"b{form.suffix}")
    before, after = form.write(Path(f"a{form.suffix}"), range(5)), form.write(Path(f"c{form.suffix}"), range(30, 35))
    form.write(path, range(10, 22), lambda number: "é" if number < 20 else "bad")
    it = iter(form.read("*").shuffle(2, seed=1))
    seen = list(islice(it, 10))
    repaired = form.write(path, range(10, 22))
    seen += adapted(form.read("*").shuffle(2, seed=1), it.save_state())
    assert sorted(map(repr, comparable(seen))) == sorted(map(repr, comparable(before + repaired + after)))


@pytest.mark.parametrize("way", ["repair", "exclude", "delete", "skip"])
@pytest.mark.parametrize("is_listed", [False, True])
def test_every_way_out_of_a_truncated_shard_works_from_every_checkpoint(is_listed, way):
    def shape(read, **options):
        return Dataset.list_files("*", **options).flat_map(read) if is_listed else read("*", **options)

    form = COMPRESSED[2]
    a, b, c = (form.write(Path(f"{n}{form.suffix}"), range(10 * n, 10 * n + 6)) for n in range(3))
    whole = (path := Path(f"1{form.suffix}")).read_bytes()
    path.write_bytes(whole[:-30])
    it, states = iter(shape(read_jsonl)), []
    with pytest.raises(ckptds.DataError, match=r"on_error=.skip.*repair or exclude it, and restore with adapt=True"):
        while True:
            states.append(it.save_state())
            next(it)
    readable = b[: len(states) - 7]
    assert readable
    if way == "skip":
        with warnings.catch_warnings(action="ignore"):  # The function that makes the inner datasets is another.
            for position, state in enumerate(states):
                assert (
                    list(restored(shape(partial(read_jsonl, on_error="skip")), state)) == (a + readable + c)[position:]
                )
        return
    if way == "repair":
        path.write_bytes(whole)
    elif way == "delete":
        path.unlink()
    ds = shape(read_jsonl, exclude=path if way == "exclude" else None)
    for position, state in enumerate(states):
        assert adapted(ds, state) == ((a + b + c)[position:] if way == "repair" else a[position:] + c)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda: put("a.jsonl", [0], 2), {}, r"1 new file for the next pass \(.*a\.jsonl\)\. Exclude what is new, or"),
        (lambda: None, {"exclude": "f.*"}, r"leaves out 1 more file \(.*f\.jsonl\)\. Bring back what is gone, or"),
        (lambda: os.remove("b.jsonl"), {}, r"has lost 1 file \(.*b\.jsonl\)\. Bring back what is gone, or"),
        (lambda: put("h.jsonl", range(40, 50)), {}, r"reads .*h\.jsonl, whose content has changed.*, or"),
    ],
)
@pytest.mark.parametrize("source", SOURCES)
def test_without_adapt_the_message_says_what_has_changed(source, change, options, message):
    corpus()
    blob = state_at(source(), 3)
    change()
    with pytest.raises(MismatchError, match=rf"{message} pass adapt=True"):
        restored(source(**options), blob)
    assert adapted(source(**options), blob)


@pytest.mark.parametrize("source", SOURCES)
def test_excluding_a_new_file_goes_on_without_adapt(source):
    corpus()
    expected, blob = read(source()), state_at(source(), 13)
    put("a.jsonl", [99], 2)
    assert read(restored(source(exclude="a.jsonl"), blob)) == expected[13:]


@pytest.mark.parametrize("source", SOURCES)
def test_new_files_join_a_loaders_next_epoch_as_if_they_had_always_been_there(source):
    corpus()
    expected = read(source().batch(4))
    loader = Loader(source().batch(4))
    first, state = read(iter(loader), 3), loader.state_dict()
    put("a.jsonl", range(50, 54), 2), put("e.jsonl", range(60, 64), 3), put("z.jsonl", range(70, 74), 2)
    loader = Loader(source().batch(4))
    loader.load_state_dict(state, adapt=True)
    assert first + read(iter(loader)) == expected
    assert read(iter(loader)) == read(source().batch(4).iterator(epoch=1))


@pytest.mark.parametrize("source", SOURCES)
def test_a_file_that_is_let_in_again_joins_the_next_pass(source):
    everything = corpus()
    it = iter(source(exclude="d.jsonl").repeat(2))
    seen = read(it, 5)
    seen += adapted(source().repeat(2), it.save_state())
    assert sorted(seen[:30]) == everything[:10] + everything[20:]
    assert sorted(seen[30:]) == everything


@pytest.mark.parametrize("excluded_first", [False, True])
@pytest.mark.parametrize("source", SOURCES)
def test_a_deleted_file_costs_a_buffer_at_most_and_says_so(source, excluded_first):
    everything = corpus(size=30)
    it = iter(source().shuffle(8, seed=1))
    seen, blob = read(it, 12), it.save_state()
    name = "bdfh"[seen[-1] // 30] + ".jsonl"
    if excluded_first:
        blob = restored(source(exclude=name).shuffle(8, seed=1), blob, adapt=True).save_state()
    os.remove(name)
    ds = source(exclude=name).shuffle(8, seed=1)
    with pytest.raises((MismatchError, FileNotFoundError), match="adapt=True"):
        restored(ds, blob)
    with pytest.warns(CheckpointWarning, match="a buffer's worth of elements may repeat or be missed"):
        seen += adapted(ds, blob)
    assert max(Counter(seen).values()) == 1
    assert len([x for x in everything if x not in seen and x // 30 != "bdfh".index(name[0])]) <= 8


@pytest.mark.parametrize("source", SOURCES[:2])
def test_a_file_that_is_deleted_under_a_run_says_how_to_go_on(source):
    everything = corpus()
    it = iter(source())
    seen = read(it, 3)
    number = min({0, 1, 2, 3} - {x // 10 for x in seen})
    os.remove(name := "bdfh"[number] + ".jsonl")
    with pytest.raises(FileNotFoundError, match="exclude it and restore with adapt=True"):
        for x in it:
            seen.append(x)
    seen += adapted(source(exclude=name), it.save_state())
    assert sorted(seen) == [x for x in everything if x // 10 != number]


def test_a_file_may_be_taken_out_of_a_list_of_names():
    everything = corpus(["s0", "s1", "s2"])
    it = iter(read_jsonl(["s0.jsonl", "s1.jsonl", "s2.jsonl"]).shuffle(4, seed=1))
    seen = read(it, 11)
    seen += adapted(read_jsonl(["s0.jsonl", "s2.jsonl"]).shuffle(4, seed=1), it.save_state())
    assert sorted(seen) == everything[:14] + everything[20:]


def test_deleted_files_that_cannot_be_guessed_must_be_named():
    everything = corpus(["ant", "bee", "cat", "dog", "eel"])
    blob = state_at(one_reader(), 3)
    os.remove("bee.jsonl"), os.remove("dog.jsonl")
    with pytest.raises(MismatchError, match="Name any deleted files in exclude="):
        restored(one_reader(), blob, adapt=True)
    following = adapted(one_reader(exclude=["bee.jsonl", "dog.jsonl"]), blob)
    assert following == everything[3:10] + everything[20:30] + everything[40:]


def test_new_files_that_look_old_must_be_touched():
    names = [f"{number * 7919 % 1000:03}x" for number in range(60)]
    everything = corpus(sorted(names[:40]), size=1)
    blob = state_at(one_reader(), 3)
    for name in names[40:]:
        put(f"{name}.jsonl", [99], 0)
    with pytest.raises(MismatchError, match="as with touch"):
        restored(one_reader(), blob, adapt=True)
    for name in names[40:]:
        Path(f"{name}.jsonl").touch()
    assert adapted(one_reader(), blob) == everything[3:]


def test_files_of_one_name_in_several_folders_are_told_apart():
    everything = [x for n in (1, 2, 3) for x in put(f"day{n}/data.txt", range(10 * n, 10 * n + 4))]
    blob = state_at(read_lines("*/*").map(int).repeat(2), 1)
    new = put("day0/data.txt", [5], 2)
    following = adapted(read_lines("*/*", exclude="day2/data.txt").map(int).repeat(2), blob)
    assert following == everything[1:4] + everything[8:] + new + everything[:4] + everything[8:]


def test_a_repair_of_what_has_been_read_goes_by_lines_and_warns():
    put("a.jsonl", range(6))
    blob = state_at(one_reader(), 3)
    put("a.jsonl", [1000, *range(1, 6)])
    with pytest.warns(CheckpointWarning, match=r"a\.jsonl has changed in the part that the run had read"):
        assert adapted(one_reader(), blob) == [3, 4, 5]


@pytest.mark.parametrize("form", [COMPRESSED[3], UNCOMPRESSED[3]], ids=suffix_of)
def test_a_file_that_now_ends_before_the_position_can_be_skipped(form):
    form.write(path := Path(f"a{form.suffix}"), range(20))
    after = form.write(Path(f"b{form.suffix}"), range(20, 25))
    blob = state_at(form.read("*"), 18)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3 + 1])
    with pytest.raises(ckptds.DataError, match='on_error="skip"'):
        restored(form.read("*"), blob, adapt=True)
    skipping = form.read("*", on_error="skip")
    assert list(restored(skipping, restored(skipping, blob, adapt=True).save_state())) == after


@pytest.mark.parametrize("form", [TOKENS, SAVED], ids=suffix_of)
def test_a_shuffled_pass_keeps_its_order_without_a_file_that_has_been_cut_short(form):
    files = [form.write(Path(f"{n}{form.suffix}"), range(1000 * n, 1000 * n + 4 + n)) for n in range(4)]
    ds = form.read("*").shuffle(seed=2)
    expected, blob, gone = comparable(ds), state_at(ds, 5), comparable(files[2])
    (path := Path(f"2{form.suffix}")).write_bytes(path.read_bytes()[:-9])
    with pytest.raises((ckptds.DataError, ckptds.CorruptBlobError), match="exclude it, and restore with adapt=True"):
        form.read("*").shuffle(seed=2)
    following = adapted(form.read("*", exclude=path).shuffle(seed=2), blob)
    assert comparable(following) == [each for each in expected[5:] if each not in gone]


def test_tokens_that_are_appended_to_a_file_join_the_next_pass():
    np.arange(6, dtype="uint16").tofile("a.bin"), np.arange(10, 16, dtype="uint16").tofile("b.bin")

    def rows():
        return ckptds.read_tokens("*", 1, "uint16").shuffle(seed=1).repeat(2).map(lambda row: int(row[0]))

    expected, blob = read(rows(), 12), state_at(rows(), 4)
    np.arange(9, dtype="uint16").tofile("a.bin")
    following = adapted(rows(), blob)
    assert following[:8] == expected[4:]
    assert sorted(following[8:]) == [*range(9), *range(10, 16)]


@pytest.mark.parametrize("after", [lambda ds: ds, lambda ds: ds.shuffle(seed=3), lambda ds: ds.shuffle(3, seed=3)])
def test_skipping_can_be_turned_on_under_an_index_without_adapt(after):
    good = put("a.jsonl", range(12)) + [x for x in put("b.jsonl", [20, 21, "{", 22, "{", 23]) if x != "{"]
    it, seen = iter(after(read_jsonl("*.jsonl", index="index")).repeat(2)), []
    with pytest.raises(ckptds.DataError, match='on_error="skip"'):
        for x in it:
            seen.append(x)
    skipping = after(read_jsonl("*.jsonl", index="index", on_error="skip")).repeat(2)
    seen += read(it := restored(skipping, it.save_state()), 1)
    seen += restored(skipping, it.save_state())
    assert sorted(seen[:16]) == sorted(seen[16:]) == good


@pytest.mark.parametrize("source", [one_reader, by_index])
def test_a_split_keeps_its_parts_and_so_takes_no_new_file(source):
    corpus()
    train = read(source().split([0.7, 0.3])[0].repeat(2))
    blob = state_at(source().split([0.7, 0.3])[0].repeat(2), 5)
    put("a.jsonl", range(50, 60), 2)
    with pytest.warns(CheckpointWarning, match="New files are not read in this run"):
        following = adapted(source(exclude="f.jsonl").split([0.7, 0.3])[0].repeat(2), blob)
    assert following == [x for x in train[5:] if x // 10 != 2]


@pytest.mark.parametrize(
    ("index", "change"), [(None, {"exclude": "d.jsonl"}), ("i", {"exclude": "d.jsonl"}), ("i", {"on_error": "skip"})]
)
def test_a_split_of_changed_files_warns_of_its_other_parts_and_the_advice_keeps_them_apart(index, change):
    def parts(**options):
        return read_jsonl("*.jsonl", index=index, **options).split([0.7, 0.3])

    corpus(size=30)
    if "on_error" in change:
        put("d.jsonl", [*range(30, 40), "{", *range(41, 60)])
    blob = state_at(parts()[0].repeat(2), 3)
    with pytest.warns(CheckpointWarning, match="starts afresh.*overlap this one"):
        trained = set(restored(parts(**change)[0].repeat(2), blob, adapt="exclude" in change))
    assert trained & set(parts(**change)[1])
    assert not trained & set(parts()[1].ignore_errors() if index else parts()[1])


def test_a_trace_follows_a_shard_past_the_places_of_an_excluded_file():
    def build(**options):
        return by_index(**options).shard(2, 0).repeat().batch(4)

    corpus()
    before = state_at(build(), 1)
    after = restored(ds := build(exclude="d.jsonl"), before, adapt=True)
    blob = after.save_state()
    for position in range(1, 6):
        origins = ckptds.trace(ds, position, blob)
        assert [10 * "bdfh".index(Path(o.path).stem) + o.index for o in origins] == next(after).tolist()
        assert ckptds.trace(ds, position, before, adapt=True) == origins


@pytest.mark.parametrize("repeats_first", [False, True])
def test_a_part_that_loses_its_only_file_says_so(repeats_first):
    def documents(number, **options):
        files = Dataset.list_files("*.jsonl", **options).shard(4, number)
        return files.repeat().interleave(read_jsonl, 1) if repeats_first else files.interleave(read_jsonl).repeat()

    def mixed(**options):
        return Dataset.sample_from_datasets({"web": documents(3, **options), "other": Dataset.counter()})

    corpus()
    with pytest.warns(UserWarning, match="'web' is empty"):
        read(restored(mixed(exclude="d.jsonl"), state_at(mixed(), 8), adapt=True), 100)
    with pytest.raises((ValueError, RuntimeError), match=r"part 3 (is empty|ended early).*do not exclude it"):
        read(Dataset.partitioned(lambda n: documents(n, exclude="d.jsonl").batch(1), 4).distribute(2, 1), 3)


def test_a_cache_refuses_another_list_and_says_how_to_keep_the_old_one():
    everything = corpus()
    blob = state_at(one_reader().cache(), 5)
    put("a.jsonl", [99], 2)
    with pytest.raises(MismatchError, match=r"1 new file.*stage 2 cache\. Exclude any new files"):
        restored(one_reader().cache(), blob, adapt=True)
    assert read(restored(one_reader(exclude="a.jsonl").cache(), blob)) == everything[5:]


@pytest.mark.parametrize("source", [one_reader, by_index])
def test_shards_that_stand_at_different_places_stay_disjoint(source):
    everything = corpus()
    its = [iter(source().map(abs).shard(2, n)) for n in range(2)]
    seen = read(its[0], 2) + read(its[1], 13)
    for n, it in enumerate(its):
        seen += adapted(source(exclude="d.jsonl").map(abs).shard(2, n), it.save_state())
    assert max(Counter(seen).values()) == 1
    assert sorted(x for x in seen if x // 10 != 1) == everything[:10] + everything[20:]


def parts(world_size=1, rank=0, repeats=None, **options):
    def part(number):
        return by_index(**options).shard(2, number).repeat(repeats).batch(2)

    return Dataset.partitioned(part, 2).distribute(world_size, rank)


@pytest.mark.filterwarnings("ignore:.*make_part:ckptds.CheckpointWarning")
def test_parts_take_a_change_on_another_number_of_ranks():
    corpus()
    blob = ckptds.merge_states([state_at(parts(2, rank), 2) for rank in range(2)])
    put("a.jsonl", range(50, 60), 2)
    whole = read(restored(parts(exclude="d.jsonl"), blob, adapt=True), 25)
    ranks = [read(restored(parts(2, rank, exclude="d.jsonl"), blob, adapt=True), 25) for rank in range(2)]
    assert [left + right for left, right in zip(*ranks, strict=True)] == whole
    assert {x for batch in whole for x in batch} == {*range(10), *range(20, 40), *range(50, 60)}


def test_finite_parts_refuse_an_exclusion_that_would_put_ranks_out_of_step():
    corpus()
    blob = ckptds.merge_states([state_at(parts(2, rank, 1), 2) for rank in range(2)])
    refused = 0
    for name in "bdfh":
        try:
            ranks = [restored(parts(2, rank, 1, exclude=f"{name}.*"), blob, adapt=True) for rank in range(2)]
        except MismatchError as error:
            refused += "the ranks would not end together" in str(error)
        else:
            assert len(read(ranks[0])) == len(read(ranks[1]))
    assert refused


def test_process_workers_follow_the_old_list():
    everything = corpus()

    def job(**options):
        files = Dataset.list_files("*.jsonl", **options).repeat(2)
        return files.interleave(read_jsonl, 2, num_parallel_calls=1, executor="process").shuffle(3, seed=1)

    with iter(job()) as it:
        seen, blob = read(it, 6), it.save_state()
    new = put("a.jsonl", [99], 2)
    with restored(job(exclude="d.jsonl"), blob, adapt=True) as it:
        seen += it
    assert sorted(seen) == sorted(2 * (everything[:10] + everything[20:]) + everything[10:14] + new)


@pytest.mark.parametrize("source", SOURCES)
def test_traces_and_profiled_runs_follow_the_old_list(source):
    corpus()
    blob = state_at(source().shuffle(3, seed=1), 6)
    put("a.jsonl", [99], 2)
    ds = source(exclude="b.jsonl").shuffle(3, seed=1)
    with ds.iterator(profile=True) as it:
        it.restore_state(blob, adapt=True)
        blob, following = it.save_state(), read(it, 9)
    for position, x in enumerate(following, 6):
        [origin] = ckptds.trace(ds, position, blob)
        assert (Path(origin.path).stem, origin.index) == ("bdfh"[x // 10], x % 10)


def test_a_state_forgets_lists_that_no_replay_needs():
    corpus()
    blob = state_at(one_reader().repeat(), 3)
    sizes = []
    for day in range(12):
        put(f"a{day:02}.jsonl", [day], 2 + day)
        it = restored(one_reader().repeat(), blob, adapt=True)
        it.advance(100)
        sizes.append(len(blob := it.save_state()))
    assert max(sizes) < sizes[0] + 20


def test_a_bucket_takes_the_same_changes(s3):
    for number in range(70):
        s3.put(f"{2 * number:03}.jsonl", b"%d\n%d\n" % (number, number))
    source = partial(read_jsonl, f"{s3.bucket}/*.jsonl", storage_options=s3.options)
    blob = state_at(source().repeat(2), 3)
    s3.put("003.jsonl", b"99\n"), s3.delete("004.jsonl")
    with restored(source(exclude="002.jsonl").repeat(2), blob, adapt=True) as it:
        assert read(it, 2) == [3, 3]
        it.advance(2 * 66)
        assert read(it, 4) == [0, 0, 99, 3]


@pytest.mark.parametrize("name", ["read_lines", "interleave"])
def test_a_state_of_the_first_release_takes_a_new_file(name, monkeypatch):
    shutil.copytree(pipelines.DATA, "data")
    monkeypatch.setattr(pipelines, "DATA", Path("data"))
    blob = (pipelines.FOLDER / "states" / f"{name}.state").read_bytes()
    expected = read(restored(pipelines.PIPELINES[name](), blob))
    put("data/0.txt", [99], 10**9)
    assert adapted(pipelines.PIPELINES[name](), blob) == expected


@pytest.mark.parametrize(
    "old",
    [
        None,
        ([(0, 9)], {}, {}, (0,), False),
        ([], {9: "x"}, {}, (0,), False),
        ([], {0: ".."}, {}, (0,), False),
        ([], {0: "a\0"}, {}, (0,), False),
        ([], {}, {0: -1}, (0,), False),
        ([], {}, {0: 2**62, 1: 2**62}, (0,), False),
        ([], {}, {}, (-1,), False),
    ],
)
@pytest.mark.parametrize("source", [one_reader, by_index])
def test_a_forged_record_of_an_earlier_list_is_refused(source, old):
    corpus()
    state = read_state(state_at(source(), 3))
    stages, _ = unpack_value(state.scope.packed)
    forged = Scope(pack_value([stages, [[1, "paths", [[(5,), old, False]]]]]))
    with pytest.raises(ckptds.CorruptBlobError, match="malformed"):
        restored(source(), write_state(state._replace(scope=forged)))


def test_a_name_in_a_state_never_leads_out_of_the_folders_of_the_list():
    put("data/a.jsonl", range(3)), put("secret.jsonl", [666])
    state = read_state(read_jsonl("data/*").iterator().save_state())
    step = [], {0: "../secret.jsonl"}, {}, (9,), False
    forged = Scope(pack_value([unpack_value(state.scope.packed)[0], [[1, "paths", [[(5,), step, False]]]]]))
    with pytest.raises(FileNotFoundError, match=r"data/secret\.jsonl"):
        read(restored(read_jsonl("data/*"), write_state(state._replace(scope=forged))))


def test_an_old_list_outlasts_a_second_adapting_restore_while_a_replay_needs_it():
    corpus()

    def job():
        return Dataset.sample_from_datasets([interleaved().repeat(2), by_index().repeat(2)]).shuffle(8, seed=1)

    expected, blob = read(job(), 30), state_at(job(), 3)
    put("a.jsonl", [99], 2)
    for _ in range(2):
        blob = restored(job(), blob, adapt=True).save_state()
    assert read(restored(job(), blob), 27) == expected[3:]


def test_a_long_list_takes_many_changes_at_once():
    names = [f"{number * 7919 % 10007:05}x" for number in range(130)]
    old, new = sorted(names[:100]), names[100:]
    corpus(old, size=1)
    excluded = [f"{name}.jsonl" for name in old[10:90:2]]
    blob = state_at(one_reader(exclude=excluded[::2]), 3)
    for name in new:
        put(f"{name}.jsonl", [999], 2)
    put(f"{old[5]}.jsonl", [555], 3), os.remove(f"{old[95]}.jsonl")
    expected = [555 if x == 5 else x for x in range(3, 100) if x not in [*range(10, 90, 2), 95]]
    assert adapted(one_reader(exclude=excluded), blob) == expected


@pytest.mark.parametrize("deleted", [2, 6, 7])
def test_the_lengths_of_up_to_six_deleted_files_are_known(deleted):
    for number in range(10):
        np.arange(100 * number, 100 * number + 3 + number**2 % 7, dtype="uint16").tofile(f"{number}.bin")

    def rows():
        return ckptds.read_tokens("*", 1, "uint16").shuffle(seed=1).map(lambda row: int(row[0]))

    expected, blob = read(rows()), state_at(rows(), 4)
    for number in range(1, 1 + deleted):
        os.remove(f"{number}.bin")
    if deleted <= 6:
        assert adapted(rows(), blob) == [x for x in expected[4:] if not 1 <= x // 100 <= deleted]
    else:
        with pytest.warns(CheckpointWarning, match="does not say how long each file was"):
            assert {x // 100 for x in adapted(rows(), blob)} == {0, 8, 9}


def paths(**options):
    return Dataset.list_files("*.jsonl", **options)


@pytest.mark.parametrize(
    "job",
    [
        lambda **o: paths(**o).map(Path).shuffle(4, seed=5).flat_map(read_jsonl),
        lambda **o: paths(**o).shuffle(4, seed=5).map(lambda path: read(read_jsonl(path))).unbatch(),
        lambda **o: (
            paths(**o).enumerate().interleave(lambda _, path: read_jsonl(path), 3).window(3).flat_map(lambda w: w)
        ),
        lambda **o: by_index(**o).ignore_errors(),
        lambda **o: Dataset.zip((by_index(**o), Dataset.range(99))).shuffle(seed=2).map(lambda x, _: x),
        lambda **o: by_index(**o).concatenate(Dataset.range(0)).shuffle(seed=2).prefetch(2),
        lambda **o: by_index(**o).batch(4).distribute(1, 0).map(list),
        lambda **o: Dataset.by_epoch(lambda epoch: one_reader(**o).shuffle(3, seed=epoch)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*captured values differ:ckptds.CheckpointWarning")
@pytest.mark.parametrize("name", "bh")
def test_an_exclusion_loses_nothing_else_in_rarer_shapes(job, name):
    everything, gone = corpus(), "bdfh".index(name)
    it = iter(job())
    seen = read(it, 3)
    put("a.jsonl", [99], 2)
    seen = np.hstack(seen + adapted(job(exclude=f"{name}.jsonl"), it.save_state())).tolist()
    assert sorted(x for x in seen if x // 10 != gone) == [x for x in everything if x // 10 != gone]
    assert len(seen) == len(set(seen))
    assert len(seen) < 40 or seen[0] // 10 == gone


def test_a_file_that_arrives_between_two_ranks_starts_is_warned_of_and_a_restart_mends_it():
    def rank(number, blob=None):
        def make_part(part):
            return Dataset.list_files("*.jsonl").shard(2, part).interleave(read_jsonl, 1).repeat().batch(1)

        ds = Dataset.partitioned(make_part, 2).distribute(2, number)
        return iter(ds) if blob is None else restored(ds, blob, adapt=True)

    everything = corpus(size=2)
    ranks = [rank(0), rank(1)]
    assert [read(it, 1) for it in ranks] == [[[0]], [[2]]]
    ckptds.merge_states([it.save_state() for it in ranks])
    everything += put("a.jsonl", [8, 9], time=2)
    next(late := rank(1))
    with pytest.warns(CheckpointWarning, match="different files .* adapt=True"):
        blob = ckptds.merge_states([ranks[0].save_state(), late.save_state()])
    ranks = [rank(number, blob) for number in range(2)]
    first, second = ({x for [x] in read(it, 20)[4:]} for it in ranks)
    assert (sorted([*first, *second])) == everything
    ckptds.merge_states([it.save_state() for it in ranks])


@pytest.mark.parametrize("change", [lambda: put("d.jsonl", range(11, 20), 2), lambda: os.remove("d.jsonl")])
def test_what_a_shortened_or_deleted_file_costs_a_buffer_does_not_depend_on_reading_ahead(change):
    def builds():
        ckptds.build_index(read_jsonl("*.jsonl"), "index")
        records = read_jsonl("*.jsonl", index="index").repeat(2)
        return [each.shuffle(7) for each in (records.map(int), records.map(int, 2), records.map(int).prefetch(4))]

    corpus()
    blobs = {position: state_at(builds()[0], position) for position in range(12, 32)}
    change()
    warnings.simplefilter("ignore", CheckpointWarning)
    plain, *others = builds()
    for position, blob in blobs.items():
        with restored(plain, blob, adapt=True) as it:
            later, expected = it.save_state(), list(it)
        for ds in others:
            assert list(restored(ds, blob, adapt=True)) == list(restored(ds, later)) == expected
        [origin] = ckptds.trace(plain, position, later)
        assert list(read_jsonl(origin.path))[origin.index] == expected[0]
