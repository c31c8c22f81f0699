"""Every example in the manual and in the docstrings runs, and every link leads somewhere."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

import dynajax

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = ["dynajax", *(module.name for module in pkgutil.walk_packages(dynajax.__path__, "dynajax."))]

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in re.finditer(r"^```python\n(.*?)^```$", text, re.MULTILINE | re.DOTALL):
        # Blank lines in front make a traceback point into the page.
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, page, "exec"), namespace)
    pyplot.close("all")


@each_page
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)[^)\s]*\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    modules = dynajax, dynajax.losses, dynajax.paper, dynajax.penalties, dynajax.schedules
    names = [name for module in modules for name in module.__all__]
    assert [name for name in names if not re.search(rf"[`.]{name}[`(.]", reference)] == []


def test_docstring_examples_run():
    results = {name: doctest.testmod(importlib.import_module(name), verbose=False) for name in MODULES}
    assert sum(result.attempted for result in results.values()) > 0
    assert [name for name, result in results.items() if result.failed] == []
