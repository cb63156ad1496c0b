"""The benchmarks run, at a tiny size and without peers, and refuse a contender that does less. Nothing is timed."""

import dataclasses
import itertools
import re
import shutil
import subprocess
import sys

import pytest

from benchmarks import settings, throughput
from benchmarks.__main__ import TABLES, WORKLOADS, main
from benchmarks.timing import WrongOutput
from benchmarks.workloads import arrays, text
from benchmarks.workloads.base import Contender

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


def run(*arguments):
    command = [sys.executable, "-m", "benchmarks", "--scale", "0.002", "--pairs", "1", "--peers", *arguments]
    return subprocess.run(command, cwd=settings.ROOT, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout


def blocks_and_prose(page):
    pattern = re.compile(r"<!-- generated: (\w+) -->\n(.*?)<!-- end: \1 -->", re.DOTALL)
    return dict(pattern.findall(page)), pattern.sub("", page)


def race(workload, pipeline, folder):
    contenders = {**workload.contenders, "ckptds": Contender(pipeline)}
    return throughput.race(
        dataclasses.replace(workload, contenders=contenders), settings.Settings(folder, 0.005, 1, ())
    )


def test_every_workload_reports_a_share_and_says_which_peers_did_not_run():
    output = run("--only", *WORKLOADS)
    for name in ["Elements", "Arrays", "Text", "Workers", "TFRecord", "JSONL", "Gzip", "Zstd"]:
        assert re.search(rf"^\| {name} \| \d+\.\d+( \| (left out|n/a)){{4}} \| 0\.\d\d: ", output, re.MULTILINE)
    assert re.search(r"^\| Lines \| \d+\.\d+( \| n/a){4} \| none \|", output, re.MULTILINE)


@pytest.mark.thorough
def test_write_replaces_the_tables_that_ran_and_nothing_else(tmp_path):
    page = tmp_path / "benchmarks.md"
    shutil.copy(settings.ROOT / "docs" / "benchmarks.md", page)
    before, prose = blocks_and_prose(page.read_text("utf-8"))
    tables = [name for name in TABLES if name != "corpora"]
    output = run("--only", *tables, "--write", str(tmp_path))
    after, prose_after = blocks_and_prose(page.read_text("utf-8"))
    assert prose_after == prose
    assert [after.pop(name) for name in ("workloads", "corpora")] == [before["workloads"], before["corpora"]]
    assert set(after) == set(tables)
    for block in after.values():
        table, provenance = block.strip().rsplit("\n\n", 1)
        assert "| --- |" in table and table in output
        assert "--scale 0.002" in provenance


def test_the_corpora_are_tokenised_by_each_contender_with_the_given_tokenizer(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([__doc__] * 2, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save(path := str(tmp_path / "tokenizer.json"))
    output = run("--only", "corpora", "--tokenizer", path)
    assert re.search(r"^\| ckptds \| [\d,]+ \| .* \| 1.00: ", output, re.MULTILINE)
    assert "| Zephon | left out |" in output


def test_the_chart_labels_each_bar(tmp_path):
    pytest.importorskip("matplotlib")
    from benchmarks import chart

    absent = dict.fromkeys(settings.PEERS, "left out")
    chart.draw([throughput.Result(text.WORKLOAD, 1, {"ckptds": [(3.0, 8.1)]}, absent)], tmp_path / "chart.svg")
    labels = re.findall(r">([^<>]+)</text>", (tmp_path / "chart.svg").read_text("utf-8"))
    assert {"Text", "ckptds", "0.37", "left out"} <= set(labels)


@pytest.mark.parametrize("name", ["elements", "arrays", "text", "tfrecord"])
def test_a_contender_that_drops_an_element_is_refused(name, tmp_path):
    workload = WORKLOADS[name]
    with pytest.raises(WrongOutput, match="count and checksum"):
        race(workload, lambda source, seed: itertools.islice(workload.limit(source, seed), 1, None), tmp_path)


def test_a_contender_that_mixes_up_labels_is_refused(tmp_path):
    with pytest.raises(WrongOutput, match="count and checksum"):
        race(arrays.WORKLOAD, lambda rows, seed: ((x, y[::-1]) for x, y in arrays.limit(rows, seed)), tmp_path)


def test_a_contender_that_ignores_the_seed_is_refused(tmp_path):
    with pytest.raises(WrongOutput, match="does not shuffle"):
        race(text.WORKLOAD, lambda corpus, seed: text.limit(corpus, 0), tmp_path)


def test_a_contender_that_does_less_once_it_is_timed_is_refused(tmp_path):
    lengths = iter([None])
    workload = WORKLOADS["elements"]
    with pytest.raises(WrongOutput, match="gave 3 elements"):
        race(workload, lambda count, seed: itertools.islice(workload.limit(count, seed), next(lengths, 3)), tmp_path)


def test_a_missing_peer_is_reported_as_not_installed(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "grain", None)
    result = throughput.race(WORKLOADS["elements"], settings.Settings(tmp_path, 0.001, 1, ("Grain",)))
    assert result.cell("Grain") == "not installed"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--scale", "0"], "above 0"), (["--only", "text", "--write"], "all of them or none")],
)
def test_bad_options_are_refused_before_anything_runs(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err
