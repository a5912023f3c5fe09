"""Runs the Python code blocks of the Markdown pages, and the docstring examples."""

import doctest
import re

import pytest
import torch

import fused_adam
from support import REPOSITORY

DISTRIBUTED_PAGE = REPOSITORY / "docs/distributed.md"
PAGES = sorted({*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")} - {DISTRIBUTED_PAGE})


def read_code_blocks(page):
    """Returns the code blocks, padded with newlines so that tracebacks give the page's lines."""
    text = page.read_text(encoding="utf-8")
    matches = re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, match.start(1)) + match[1] for match in matches]


def run_page(page):
    """Runs the blocks in one namespace, so that later blocks can use earlier definitions."""
    assert read_code_blocks(page)
    namespace = {"__name__": "__main__"}
    for block in read_code_blocks(page):
        exec(compile(block, page, "exec"), namespace)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if read_code_blocks(page)], ids=lambda page: page.name
)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)


def test_distributed_page(ranks):
    ranks.run(run_page, DISTRIBUTED_PAGE)


def test_adamw_docstring():
    namespace, parser = {"torch": torch, "fused_adam": fused_adam}, doctest.DocTestParser()
    test = parser.get_doctest(fused_adam.AdamW.__doc__, namespace, "AdamW", None, 0)
    assert tuple(doctest.DocTestRunner().run(test)) == (0, 5)
