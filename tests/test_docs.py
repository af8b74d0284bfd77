"""The examples in docstrings and in the manual are true, and the manual's links lead somewhere."""

import doctest
import importlib
import re
from pathlib import Path

import pytest
import torch

import convpool

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def read(path):
    return path.read_text(encoding="utf-8")


def with_examples(paths):
    return [path.relative_to(ROOT).as_posix() for path in paths if ">>> " in read(path)]


@pytest.mark.parametrize("path", with_examples(sorted(ROOT.glob("src/**/*.py"))))
def test_docstring_examples(path):
    name = path.removeprefix("src/").removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    results = doctest.testmod(importlib.import_module(name), optionflags=FLAGS)
    assert results.attempted and not results.failed


@pytest.mark.parametrize("path", with_examples(PAGES))
def test_page_examples(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = re.sub(r"(?m)^```.*", "", read(ROOT / path))  # a fence is no part of an example's output
    names = {"convpool": convpool, "torch": torch}
    examples = doctest.DocTestParser().get_doctest(text, names, path, path, 0)
    results = doctest.DocTestRunner(optionflags=FLAGS).run(examples)
    assert results.attempted and not results.failed


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", FENCED.sub("", read(page)))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", read(page)))
    broken = []
    for link in re.findall(r"""(?:\]\(|src=")(?!\w+:)([^)"\s]+)""", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken
