"""The manual's pages, and their code blocks, links and anchors."""

import re
from collections import Counter
from itertools import pairwise

from markdown_it import MarkdownIt

from tests.support.processes import ROOT

PAGES = sorted(str(p.relative_to(ROOT)) for p in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def blocks(page, *languages):
    return [token for token in tokens(page) if token.type == "fence" and token.info in languages]


def links(page):
    """The targets of its links and pictures."""
    inline = [child for token in tokens(page) for child in token.children or []]
    return [
        t.attrs.get("href") or t.attrs["src"] for t in inline if t.type in ("link_open", "image")
    ]


def anchors(page):
    """As GitHub makes them from the headings."""
    seen, found = Counter(), set()
    for opening, heading in pairwise(tokens(page)):
        if opening.type == "heading_open":
            words = "".join(child.content for child in heading.children).lower()
            anchor = re.sub(r"[^\w\- ]", "", words).replace(" ", "-")
            found.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
            seen[anchor] += 1
    return found
