import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(name, capsys, *arguments):
    runpy.run_path(str(EXAMPLES / name))["main"](*arguments)
    return capsys.readouterr().out


@pytest.mark.thorough
def test_the_fuzzer_finds_the_shared_buffer_and_passes_the_mended_iterator(capsys):
    faulty, mended = output_of("fuzz_my_iterator.py", capsys).split("== MendedLines")
    assert "shares memory with the running iterator" in faulty
    assert mended.strip() == "resumes exactly"


def test_torchdatas_plain_loader_passes(capsys):
    pytest.importorskip("torchdata")
    assert ", StatefulDataLoader: passes" in output_of("check_other_loaders.py", capsys, ["torchdata"])


def test_grains_packer_is_found_to_lose_a_document_through_json(capsys):
    grain = pytest.importorskip("grain")
    sound, packer = output_of("check_other_loaders.py", capsys, ["grain"]).split("concat-then-split packing: ")
    assert "batch: passes" in sound
    if grain.__version__ == "0.2.19":
        assert "rows were lost" in packer
        assert "came back changed from json" in packer


def test_hugging_faces_shuffle_is_found_to_drop_its_buffer(capsys):
    pytest.importorskip("datasets")
    assert "were lost" in output_of("check_other_loaders.py", capsys, ["datasets"]).split("shuffle: FAILS")[1]
