"""The oracle finds faults that are planted in a copy of the release, and none in the release itself."""

import shutil

import pytest

from tests.oracle import trees

pytestmark = pytest.mark.skipif(not trees.has_release(), reason="the release is not in this clone's history")

KINDS = ["names", "plain", "parts", "adapted", "loader"]
FAULTS = {
    # The kind that must notice, a file, a piece of it, what replaces that, and what the oracle must say.
    "another order": ("loader", "core/randomness.py", "repr(parts)", "repr((parts, 1))", "an unbroken run: element"),
    "a state read wrongly": (
        "plain",
        "iterator.py",
        "        self._on_end = None\n        for text",
        "        self.advance(int(state.position == 3))\n        for text",
        "the state at 3: element 3",
    ),
    "a warning": (
        "plain",
        "iterator.py",
        "        stream = Stream(*",
        "        restore.warnings.append('wolf')\n        stream = Stream(*",
        "CheckpointWarning: wolf",
    ),
    "a standalone state": ("plain", "portable.py", "    return iterator\n", "    return iter(())\n", "standalone"),
    "a wrong merge": ("parts", "state/merging.py", "{number: _agreed", "{first.total + ~number: _agreed", "merging"),
    "a refused change": ("adapted", "iterator.py", "Restore(adapt=checks", "Restore(adapt=not checks", "adapt"),
    "a renamed method": ("names", "iterator.py", "def get_next", "def take_next", "DatasetIterator.get_next is gone"),
    "a new default": ("names", "iterator.py", "standalone: bool = False", "standalone=True", "default of standalone"),
    "a moved argument": ("names", "iterator.py", "advance(self, n", "advance(self, *, n", "no longer argument 1"),
    "a lost flag": ("names", "_cli/commands.py", '"--json"', '"--as-json"', "ckptds diff --json is gone"),
}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oracle")
    trees.record(trees.release(folder / "release"), folder / "answers", KINDS, size=0.06, seed=0)
    return folder


def test_the_release_agrees_with_itself(recorded):
    done = trees.compare(recorded / "release", recorded / "answers", KINDS, capture_output=True)
    assert (done.returncode, done.stdout.count("as in the release")) == (0, len(KINDS)), done.stdout + done.stderr


@pytest.mark.thorough
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(fault, recorded, tmp_path):
    kind, name, right, wrong, complaint = FAULTS[fault]
    path = shutil.copytree(recorded / "release", tmp_path / "tree") / "ckptds" / name
    assert right in path.read_text()
    path.write_text(path.read_text().replace(right, wrong))
    done = trees.compare(tmp_path / "tree", recorded / "answers", [kind], capture_output=True)
    assert done.returncode == 1
    assert complaint in done.stdout.partition("FAILED")[2], done.stdout + done.stderr
