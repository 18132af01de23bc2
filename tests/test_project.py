"""The rules of the repository that no linter checks."""

import ast
import re

import pytest

from tests.helpers import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def anchors(page):
    """Return the anchors that a Markdown renderer makes of the page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_in_the_docs_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_source_file_that_the_docs_name_exists(page):
    for path in re.findall(r"`(\w+/[\w/]+\.(?:py|cu))`", page.read_text()):
        folders = ROOT, ROOT / "kvconn", *(ROOT / "kvconn").iterdir()
        assert any((folder / path).exists() for folder in folders), path


def test_every_module_says_what_it_is_for():
    for module in (ROOT / "kvconn").rglob("*.py"):
        assert ast.get_docstring(ast.parse(module.read_text())), module


def test_no_test_imports_another():
    for module in (ROOT / "tests").rglob("*.py"):
        imports = re.findall(r"^\s*(?:from|import) tests\..*", module.read_text(), re.MULTILINE)
        assert not [line for line in imports if re.search(r"[. ]test_", line)], module
