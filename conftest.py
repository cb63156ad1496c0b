"""Docstring examples run in an empty folder, with the usual imports made."""

import os
from importlib.util import find_spec

import numpy as np
import pytest

import ckptds

NEEDS = {"torch": "torch", "lightning.py": "lightning", "orbax.py": "orbax", "huggingface": "transformers"}
collect_ignore = [f"ckptds/integrations/{path}" for path, package in NEEDS.items() if not find_spec(package)]


@pytest.fixture(autouse=True)
def _docstring_examples(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
        doctest_namespace.update(ckptds=ckptds, Dataset=ckptds.Dataset, np=np, os=os)
