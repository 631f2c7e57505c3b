"""Every Python block of the guide runs, in the order of its page, and the pages link up."""

import re

import pytest

from tests.guide.pages import GUIDE, PAGES, blocks, read, running
from tests.support import ROOT


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page.text)], ids=lambda page: page.name)
def test_page_runs_from_top_to_bottom(page):
    with running(*blocks(page.text)):
        pass  # The blocks hold the assertions.


@pytest.mark.once
def test_the_index_lists_every_page():
    index = read("README").text
    assert [page.name for page in PAGES if f"]({page.name}.md)" not in index] == ["README"]


@pytest.mark.once
def test_the_table_of_examples_lists_every_example():
    listed = re.findall(
        r"^\| \[.+?\]\((.+?)\)", (ROOT / "examples/README.md").read_text("utf-8"), re.MULTILINE
    )
    folder = ROOT / "examples"
    assert sorted(listed) == sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.py"))


@pytest.mark.once
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_sections_lead_to_a_heading(page):
    for target, anchor in re.findall(r"\]\(([^):#]*)#([^)]+)\)", page.text):
        text = (GUIDE / target).read_text(encoding="utf-8") if target else page.text
        headings = re.findall(r"^#+ (.+)$", text, re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
