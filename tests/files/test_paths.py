import glob
import os
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest

import ckptds
from ckptds import Dataset
from ckptds.files.lines import ReadLines


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, write):
    monkeypatch.chdir(tmp_path)
    for name in ["b.txt", "a.txt", "[a].txt", ".hidden.txt", "sub.txt/c.txt"]:
        write(name, name)


def test_a_glob_is_sorted_and_leaves_out_folders_and_hidden_files():
    assert list(ckptds.read_lines("*.txt")) == ["[a].txt", "a.txt", "b.txt"]
    assert list(ckptds.read_lines("**/[bc].txt")) == ["b.txt", "sub.txt/c.txt"]


def test_a_list_keeps_its_order_and_a_set_is_sorted():
    assert list(ckptds.read_lines([Path("b.txt"), "?.txt"])) == ["b.txt", "a.txt", "b.txt"]
    assert list(ckptds.read_lines({"b.txt", "a.txt", "[a].txt"})) == ["[a].txt", "a.txt", "b.txt"]


def test_an_existing_path_wins_over_its_reading_as_a_glob():
    assert list(ckptds.read_lines("[a].txt")) == ["[a].txt"]


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("s{008..010}", "s008 s009 s010"),
        ("s{0..10}", "s0 s1 s2 s3 s4 s5 s6 s7 s8 s9 s10"),
        ("s{10..08}", "s10 s09 s08"),
        ("s{7..7}", "s7"),
        ("d{0..1}/s{00..01}.x", "d0/s00.x d0/s01.x d1/s00.x d1/s01.x"),
        ("d{9..10}/*", "d9/a d9/b d10/a"),
    ],
)
def test_brace_ranges_keep_their_padding_and_order(pattern, names, write):
    for name in names.split():
        write(name, name)
    assert list(ckptds.read_lines(pattern)) == names.split()
    assert list(ckptds.read_lines(["b.txt", pattern])) == ["b.txt", *names.split()]
    assert list(ckptds.read_lines(f"file://{os.getcwd()}/{pattern}")) == names.split()


def test_an_existing_path_wins_over_its_reading_as_a_range(write):
    for name in ["d0/s", "d1/s", "d{0..1}/s"]:
        write(name, name)
    for pattern in ["d{0..1}/s", "d{0..1}/*", f"file://{os.getcwd()}/d{{0..1}}/s"]:
        assert list(ckptds.read_lines(pattern)) == ["d{0..1}/s"]


@pytest.mark.parametrize("source", [ckptds.read_tar, ckptds.read_parquet, Dataset.list_files, Dataset.load])
def test_a_shard_that_is_missing_from_a_range_is_named(source, write):
    for name in ["s000.tar", "s002.tar"]:
        write(name, name)
    with pytest.raises(FileNotFoundError, match=r"no file matches s001\.tar"):
        source("s{000..002}.tar")


@pytest.mark.parametrize("pattern", ["s{0..1000000}", "s{0..999999999999999999}", "{0..9}" * 7])
def test_too_long_a_range_is_refused(pattern):
    with pytest.raises(ValueError, match="more than 1,000,000 names"):
        ckptds.read_tar(pattern)


@pytest.mark.parametrize("source", [ckptds.read_lines, Dataset.list_files, Dataset.load])
@pytest.mark.parametrize(
    ("paths", "message"),
    [("*.csv", r"no file matches \*.csv"), (["a.txt", "z.txt"], "z.txt"), ([], "is empty"), ("sub.txt", "is a folder")],
)
def test_no_match_is_an_error_at_once(source, paths, message):
    with pytest.raises(FileNotFoundError, match=message):
        source(paths)


@pytest.mark.parametrize("paths", [None, 3, [3], {"a.txt": 1}, [["a.txt"]], "", "a\0"])
def test_what_is_not_a_path_is_refused(paths):
    with pytest.raises((TypeError, ValueError), match=r"read_lines: .*must be a path"):
        ckptds.read_lines(paths)


def test_a_pipe_is_refused():
    os.mkfifo("pipe")
    with pytest.raises(ValueError, match="is a pipe"):
        ckptds.read_lines("pipe")


def test_a_broken_link_among_the_matches_is_an_error():
    os.symlink("gone", "c.txt")
    with pytest.raises(FileNotFoundError, match=r"c\.txt"):
        list(ckptds.read_lines("*.txt"))


def test_a_reader_does_not_follow_the_working_folder():
    dataset = ckptds.read_lines("a.txt")
    os.chdir("sub.txt")
    assert list(dataset) == ["a.txt"]


def test_unwrapping_looks_for_no_file():
    blob = ckptds.wrap_dataset(ckptds.read_lines("[a].txt"))
    os.remove("[a].txt")
    dataset = ckptds.unwrap_dataset(blob)
    with pytest.raises(FileNotFoundError):
        list(dataset)


@pytest.mark.parametrize("paths", [{"found": []}, {"found": "a"}, {"found": [1]}, {}])
def test_malformed_wrapped_paths_are_refused(paths):
    with pytest.raises(TypeError):
        ReadLines(paths, 10, "utf-8")


def test_list_files_is_sorted_and_indexable():
    listing = Dataset.list_files(["b.*", "?.txt", "sub.txt/*"])
    assert list(listing) == ["a.txt", "b.txt", "sub.txt/c.txt"]
    assert (len(listing), listing[1]) == (3, "b.txt")


def test_list_files_passes_the_core_checks():
    from ckptds.testing import run_core_tests

    run_core_tests(lambda: Dataset.list_files("*.txt"), lambda: Dataset.list_files("?.txt"), 3)


def test_listed_urls_can_go_to_a_reader(tmp_path):
    memory = fsspec.filesystem("memory")
    for name in ["b.txt", ".hidden.txt", "a.txt"]:
        memory.pipe(f"/{tmp_path.name}/{name}", name.encode())
    for pattern in (f"memory://{tmp_path.name}/*.txt", f"file://{tmp_path}/?.txt"):
        listing = Dataset.list_files(pattern)
        assert list(listing) == [f"{pattern[:-5]}a.txt", f"{pattern[:-5]}b.txt"]
        assert list(listing.flat_map(ckptds.read_lines)) == ["a.txt", "b.txt"]


def test_a_glob_inside_a_chained_url(tmp_path):
    import zipfile

    with zipfile.ZipFile("all.zip", "w") as archive:
        for name in ["b.txt", "a.txt"]:
            archive.write(name)
    assert list(ckptds.read_lines(f"zip://*.txt::file://{tmp_path}/all.zip")) == ["a.txt", "b.txt"]


def test_local_text_needs_no_extra_and_the_rest_names_it(write):
    import gzip

    write(gzip.compress(b"zipped"), "z.gz")
    write("", "z.zst")
    script = """
import sys
for name in ["fsspec", "pyarrow", "zstandard", "google", "google_crc32c"]:
    sys.modules[name] = None
import ckptds
print(list(ckptds.Dataset.list_files(["a.txt", "z.gz"]).flat_map(ckptds.read_lines)))
for use in [lambda: list(ckptds.read_lines("z.zst")), lambda: ckptds.read_lines("memory://a"),
            lambda: list(ckptds.read_parquet("a.txt")), lambda: list(ckptds.read_tfrecord("a.txt")),
            lambda: ckptds.parse_example(b"")]:
    try:
        use()
    except ImportError as error:
        print("ckptds[files]" in str(error))
"""
    environment = os.environ | {"PYTHONPATH": str(Path(ckptds.__file__).parents[1])}
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert result.stdout.splitlines() == ["['a.txt', 'zipped']", *["True"] * 5], result.stderr


@pytest.mark.parametrize("source", [ckptds.read_lines, Dataset.list_files])
@pytest.mark.parametrize(
    ("exclude", "left"),
    [
        ("a.txt", "[a].txt b.txt sub.txt/c.txt"),
        (["[a].txt", Path("./b.txt")], "sub.txt/c.txt"),
        ({"sub.txt/*", "z.txt", "txt"}, "[a].txt a.txt b.txt"),
        ("?.txt", "[a].txt"),
    ],
)
def test_exclude_takes_names_and_globs(source, exclude, left):
    assert list(source("**/*.txt", exclude=exclude)) == left.split()


def test_an_exclusion_that_matches_nothing_is_logged(caplog):
    ckptds.read_lines("*.txt", exclude=["a.txt", "b.tx"])
    assert caplog.messages == ["exclude=['b.tx'] matches no file of *.txt"]


def test_an_excluded_file_need_not_exist_but_one_must_be_left(tmp_path):
    assert list(ckptds.read_lines(["gone.txt", "a.txt"], exclude=tmp_path / "gone.txt")) == ["a.txt"]
    with pytest.raises(FileNotFoundError, match="exclude leaves no file"):
        ckptds.read_lines("*.txt", exclude="*")


@pytest.mark.parametrize("pattern", ["*/*.txt", "**/c.txt"])
def test_a_folder_that_cannot_be_read_is_an_error_until_it_is_excluded(pattern, write, monkeypatch):
    write("", "locked/c.txt"), write("", "lost+found/c.txt")
    scandir = os.scandir

    def guarded(path):  # Permissions do not hold for root.
        if "locked" in path or "lost+found" in path:
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    with pytest.raises(PermissionError, match=r"cannot list locked/: .* exclude='locked/\*\*'"):
        ckptds.read_lines(pattern)
    assert list(ckptds.read_lines(pattern, exclude="locked/**")) == ["sub.txt/c.txt"]


@pytest.mark.parametrize("pattern", ["./*.txt", "*//c.txt", "sub.txt/../?.txt", "*/../a.txt", "**/*/c.txt", "link/**"])
def test_a_glob_finds_what_pythons_does(pattern):
    os.symlink("sub.txt", "link")
    expected = sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
    assert list(Dataset.list_files(pattern)) == expected
