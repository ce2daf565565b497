"""Every relative link of the manual leads somewhere, and every page can be reached."""

from urllib.parse import unquote, urlsplit

import pytest

from tests.manual import pages
from tests.support.processes import ROOT


def relative_links(page):
    """Each as the file that it names, and the anchor."""
    for link in map(urlsplit, pages.links(page)):
        if not link.scheme:
            target = (ROOT / page).parent / unquote(link.path) if link.path else ROOT / page
            yield target.resolve(), link.fragment


@pytest.mark.parametrize("page", pages.PAGES)
def test_links_and_anchors_resolve(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in relative_links(page)
        if not target.exists() or (anchor and anchor not in pages.anchors(target))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in relative_links("README.md")}
    assert [page for page in pages.PAGES if (ROOT / page).resolve() not in linked] == ["README.md"]
