import re
from pathlib import Path

import pytest

import ckptds
from tests.helpers import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OPTIONAL = ("torch", "lightning", "orbax", "jax", "dask", "distributed", "torchdata", "grain", "datasets", "trl")
OPTIONAL += ("albumentations",)


def program(page):
    blocks = re.findall(r"(<!-- not run -->\s*)?^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return "\n".join(code for skipped, code in blocks if not skipped)


@pytest.mark.parametrize("page", [page for page in PAGES if program(page)], ids=lambda page: page.name)
def test_the_examples_on_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")  # Importing it would ask the network for a newer version.
    code = program(page)
    for package in OPTIONAL:
        if re.search(rf"^(import|from) (ckptds\.integrations\.)?{package}\b", code, re.MULTILINE):
            pytest.importorskip(package)
    (tmp_path / "page.py").write_text(code)
    strict = "import runpy, warnings, ckptds; warnings.resetwarnings(); "
    strict += "warnings.simplefilter('error', ckptds.CheckpointWarning); "
    run_python(strict + "runpy.run_path('page.py', run_name='__main__')", cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = Path(page.parent, target) if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_manual_names_everything_public_and_the_readme_lists_every_page():
    manual = "".join(page.read_text() for page in PAGES)
    public = [*ckptds.__all__, *(name for name in vars(ckptds.Dataset) if not name.startswith("_"))]
    assert [name for name in public if not re.search(rf"`[^`\n]*\b{name}\b[^`\n]*`", manual)] == []
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []
