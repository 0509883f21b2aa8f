"""Each page's examples run, in order, and its links lead somewhere."""

import contextlib
import functools
import re
from pathlib import Path
from unittest import mock

import pytest
from flax import nnx

import gatework as gw
from gatework.models.registry import FAMILIES, PRESETS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@contextlib.contextmanager
def registry_restored():
    """A family that an example registers must not reach other tests."""
    with mock.patch.dict(PRESETS), contextlib.ExitStack() as later:
        later.callback(FAMILIES.__delitem__, slice(len(FAMILIES), None))
        yield


def with_two_layers(load, source):
    model, tokenizer = load(source)
    model.layers = nnx.List(list(model.layers)[:2])
    return model, tokenizer


def with_its_mark(page):
    downloads = "HuggingFaceTB/" in "".join(examples(page))
    return pytest.param(page, marks=pytest.mark.trained if downloads else pytest.mark.exhaustive)


@pytest.mark.parametrize(
    "page", [with_its_mark(p) for p in PAGES if examples(p)], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page.stem in (
        "generation",
        "evaluation",
    ):  # their programs are slow to compile at full depth
        monkeypatch.setattr(gw, "load", functools.partial(with_two_layers, gw.load))
    with registry_restored():
        exec(compile("\n".join(examples(page)), page.name, "exec"), {})


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)
