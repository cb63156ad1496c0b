"""`ckptds index`."""

import json
import sys
from pathlib import Path

import pytest

import ckptds
from tests.files.formats import STREAMS
from tests.terminals import shown


def test_it_builds_on_processes_and_then_reads_only_what_is_new(run):
    pattern, elements = STREAMS[1].shards(Path("data"))
    assert run("index", pattern, "-o", "a.index", "--workers", 2) == (0, "4 files, of which 4 read; 12 records\n", "")
    elements += STREAMS[1].write(Path("data/new.jsonl"), [50])
    assert run("index", pattern, "-o", "a.index", "--workers", 1).out == "5 files, of which 1 read; 13 records\n"
    assert list(ckptds.read_jsonl(pattern, index="a.index")) == elements
    assert "files     5\n  elements  13" in run("inspect", "a.index").out
    assert json.loads(run("inspect", "a.index", "--json").out)["shards"][-1]["name"] == "new.jsonl"
    assert run("diff", "a.index", "a.index").status == 0


def test_a_terminal_shows_how_many_files_are_done(tmp_path):
    pattern, _ = STREAMS[1].shards(tmp_path)
    arguments = ["index", pattern, "-o", str(tmp_path / "a.index"), "--workers", "1"]
    text = shown(f"from ckptds._cli.commands import main; main({arguments!r})")
    assert "ckptds: indexing" in text and "0/4" in text


def test_a_glob_that_the_shell_has_expanded_serves_a_reader_with_the_glob(run):
    _, elements = STREAMS[0].shards(Path("data/en"))
    assert run("index", *sorted(Path("data/en").iterdir()), "-o", "a.index", "--workers", 1).status == 0
    assert list(ckptds.read_lines("data/*/*.txt", index="a.index")) == elements


def test_a_check_prints_each_bad_record_as_text(run):
    Path("a\x1b.jsonl").write_text("1\n\n{oops\n")
    done = run("index", "*.jsonl", "-o", "a.index", "--check")
    assert done.status == 1 and "a\\x1b.jsonl, line 3: not valid JSON" in done.out
    assert done.out.endswith("1 file, of which 1 read; 2 records, of which 1 bad\n")


def test_it_takes_the_readers_arguments(run, monkeypatch):
    Path("a.dat").write_text('title\n1|"x\n2|y\n')
    options = "--format csv --delimiter | --skip-rows 1 --column-names a,b --no-quoting"
    assert run("index", "a.dat", "-o", "a.index", *options.split()).status == 0
    named = {"delimiter": "|", "skip_rows": 1, "column_names": ["a", "b"], "quoting": False}
    assert ckptds.read_csv("a.dat", index="a.index", **named)[1] == {"a": "2", "b": "y"}
    monkeypatch.setattr(sys, "path", list(sys.path))
    pattern, elements = STREAMS[6].shards(Path("data"), [3])
    assert run("index", pattern, "-o", "b.index", "--parse", "tests.files.formats:parse_sized").status == 0
    assert STREAMS[6].read(pattern, index="b.index")[2] == elements[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.dat", "Pass --format or --parse"),
        ("a.parquet", "index=True"),
        ("missing.txt", "no file matches"),
        ("a.txt --delimiter ,", "read_lines has no argument delimiter"),
        ("a.txt --workers 0", "at least 1"),
        ("a.txt --parse json:missing", "cannot find json:missing"),
    ],
)
def test_trouble_is_one_line(arguments, message, run, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("a.txt").touch()
    done = run("index", *arguments.split(), "-o", "a.index")
    assert done.status == 2 and message in done.err and not Path("a.index").exists()
