"""What each source has given, against a count of the elements themselves."""

import gzip
import json
from collections import Counter

import numpy as np
import pytest

import ckptds
from ckptds import Dataset
from tests.helpers import ROOT, read, restored

mix = Dataset.sample_from_datasets


def tagged(name, ds):
    return ds.map(lambda _: name)


def described(it):
    listed = json.loads(json.dumps(ckptds.describe_state(it.save_state())))["sources"]
    return {each.pop("name"): ckptds.SourceStats(**each) for each in listed}


@pytest.mark.parametrize("finish", [lambda ds: ds, lambda ds: ds.prefetch(8), lambda ds: ds.map(str, 2)])
def test_counts_leave_out_read_ahead_and_hold_across_a_restore_and_in_the_state_alone(finish):
    sources = {"web": tagged("web", Dataset.range(50).repeat()), "ab": tagged("ab", Dataset.range(8).repeat())}
    ds = finish(mix(sources, {"web": 3, "ab": 1}, measure=len))
    with iter(ds) as first:
        seen = Counter(read(first, 100))
        it = restored(ds, first.save_state())
    with it:
        seen.update(read(it, 100))
        total = 3 * seen["web"] + 2 * seen["ab"]
        expected = {
            name: (seen[name], len(name) * seen[name], seen[name] / size, len(name) * seen[name] / total, 0)
            for name, size in [("web", 50), ("ab", 8)]
        }
        assert it.stats().sources == described(it) == {name: pytest.approx(each) for name, each in expected.items()}


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(4):
        lines = "".join(f"{number}{line:03}\n" for line in range(25))
        (tmp_path / f"{number}.txt").write_text(lines)
        (tmp_path / f"{number}.txt.gz").write_bytes(gzip.compress(lines.encode()))
    np.save("tokens.npy", np.zeros(400, "uint16"))
    Dataset.range(100).save("saved.ckptds")


HUNDREDS = {
    "range": (lambda: Dataset.range(100), 0),
    "arrays": (lambda: Dataset.from_tensor_slices({"x": np.zeros((100, 2))}).shuffle(), 0),
    "sequence": (lambda: Dataset.from_sequence(list(range(100))).shuffle(30), 0),
    "shard": (lambda: Dataset.range(300).shard(3, 1), 0.01),
    "take": (lambda: Dataset.range(300).take(100), 0),
    "filter": (lambda: Dataset.range(200).filter(lambda x: x % 2), 0),
    "concatenate": (lambda: Dataset.range(50).concatenate(Dataset.range(50)), 0),
    "cache": (lambda: Dataset.range(100).cache(), 0),
    "load": (lambda: Dataset.load("saved.ckptds").shuffle(), 0),
    "tokens": (lambda: ckptds.read_tokens("tokens.npy", 4, "uint16").shuffle(), 0.1),
    "lines": (lambda: ckptds.read_lines("*.txt"), 0),
    "index": (lambda: ckptds.read_lines("*.txt", index="lines.index").shuffle(), 0),
    "gzip": (lambda: ckptds.read_lines("*.gz"), 0.25),
    "interleave": (lambda: Dataset.list_files("*.txt").interleave(ckptds.read_lines, 2), 0),
    "by_epoch": (lambda: Dataset.by_epoch(lambda k: Dataset.range(k, k + 100)), 0),
}
"""Sources of a hundred elements, and how far off their epochs may be."""


@pytest.mark.parametrize("name", HUNDREDS)
def test_epochs_are_the_share_of_the_data_that_has_been_read(files, name):
    make, slack = HUNDREDS[name]
    with iter(mix([make().repeat()])) as it:
        for count in (0, 30, 160, 340):
            read(it, count - it.position)
            for sources in it.stats().sources, described(it):
                assert sources[0][:3] == (count, None, pytest.approx(count / 100, abs=slack + 1e-9))


def test_what_waits_in_a_shuffles_buffer_is_left_out(files):
    it = iter(mix([Dataset.list_files("*.txt").repeat().interleave(ckptds.read_lines, 4).shuffle(1000)]))
    read(it, 8)
    assert it.stats().sources[0].epochs == described(it)[0].epochs == pytest.approx(0.08)


def test_a_live_pipeline_knows_lengths_that_a_state_does_not(files):
    it = iter(mix([ckptds.read_tokens("tokens.npy", 4).shuffle().repeat()]))
    read(it, 130)
    assert (it.stats().sources[0].epochs, repr(described(it)[0].epochs)) == (1.3, "1")


def test_a_source_of_unknown_length_shows_whole_passes():
    it = iter(mix({"stream": Dataset.from_generator(lambda: range(10)).repeat()}))
    read(it, 25)
    assert repr(it.stats().sources["stream"].epochs) == "2" and str(it.stats()).endswith("2+")


def test_a_source_that_has_ended_keeps_its_counts():
    it = iter(mix({"once": Dataset.range(3), "twice": Dataset.range(4).repeat(2), "on": Dataset.counter()}))
    read(it, 100)
    found = it.stats().sources
    assert (found["once"][:3], found["twice"][:3], found["on"].elements) == ((3, None, 1), (8, None, 2), 89)


def test_nested_mixtures_have_joined_names_and_shares_of_their_own():
    code = mix({name: tagged(name, Dataset.range(9).repeat()) for name in ("c", "py")}, seed=1)
    it = iter(mix({"code": code, "web": tagged("web", Dataset.range(9).repeat())}))
    seen, found = Counter(read(it, 80)), it.stats().sources
    both = seen["c"] + seen["py"]
    counts = {"code": both, "code/c": seen["c"], "code/py": seen["py"], "web": seen["web"]}
    assert {name: each.elements for name, each in found.items()} == counts
    assert (found["code"].share, found["code/c"].share) == (both / 80, seen["c"] / both)


def test_parts_are_added_up_for_a_rank_and_for_the_merged_state():
    def part(index):
        sources = {name: tagged(name, Dataset.range(40).shard(4, index).repeat()) for name in "ab"}
        return mix(sources, seed=index).batch(2)

    ranks, total = [iter(Dataset.partitioned(part, 4).distribute(2, rank)) for rank in range(2)], Counter()
    for it in ranks:
        total += (seen := Counter(row for batch in read(it, 20) for row in batch))
        assert {name: each.elements for name, each in it.stats().sources.items()} == seen
    merged = ckptds.describe_state(ckptds.merge_states([it.save_state() for it in ranks]))["sources"]
    assert {each["name"]: (each["elements"], each["epochs"]) for each in merged} == {
        name: (count, pytest.approx(count / 40, abs=0.1)) for name, count in total.items()
    }


def test_a_loader_says_when_its_counts_have_started_over():
    loader = ckptds.Loader(mix([Dataset.range(3), Dataset.range(2)]))
    loader.advance(7)
    stats = loader.stats()
    assert sum(each.elements for each in stats.sources.values()) == 2 and stats.sources[0].mixture_epoch == 1
    assert "The mixture is in its epoch 1." in str(stats)


def test_steps_per_epoch_does_not_start_the_counts_over():
    loader = ckptds.Loader(mix([Dataset.range(4).repeat()]), steps_per_epoch=3)
    assert [len(list(loader)) for _ in range(2)] == [3, 3]
    assert loader.stats().sources[0] == (6, None, 1.5, 1, 0)


def test_choose_from_datasets_does_not_list_its_choices():
    it = iter(Dataset.choose_from_datasets([Dataset.range(8)] * 2, Dataset.from_sequence([0, 1, 1]).repeat()))
    read(it, 6)
    assert {name: each[:3] for name, each in it.stats().sources.items()} == {0: (2, None, 0.25), 1: (4, None, 0.5)}


def test_a_state_of_the_first_release_shows_epochs_but_no_counts():
    sources = ckptds.describe_state((ROOT / "tests/golden/v1/states/sample_from_datasets.state").read_bytes())[
        "sources"
    ]
    assert {(each["elements"], each["epochs"] > 0) for each in sources} == {(None, True), (0, False)}
