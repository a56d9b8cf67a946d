"""The pages of the manual: their examples, links and headings."""

import re
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from markdown_it import MarkdownIt

from tests.support import ROOT

PAGES = sorted({*ROOT.glob("*.md"), *ROOT.glob("[!.]*/README.md"), *ROOT.glob("docs/**/*.md")})

_RUN = ("python", "sh", "console")
_SHOWN = ("text", "json", "yaml", "nginx")
_NOT_RUN = re.compile(r"<!-- not run: .+ -->\s*")


class Example(NamedTuple):
    language: str
    code: str
    line: int
    # What the page says that it prints, or None if the page does not say.
    output: str | None


def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def examples(page):
    tokens = _tokens(page)
    for before, token, after in zip([None, *tokens], tokens, [*tokens[1:], None], strict=False):
        if token.type not in ("fence", "code_block"):
            continue
        line = token.map[0] + 2
        # Otherwise a block marked `bash` or `py` would escape the test.
        assert token.info in _RUN + _SHOWN, f"{page}:{line}: label it as one of {_RUN + _SHOWN}"
        if token.info in _SHOWN or (before and _NOT_RUN.fullmatch(before.content)):
            continue
        if token.info == "console":
            yield from _commands(token.content, line)
        else:
            output = after.content if after and after.info == "text" else None
            yield Example(token.info, token.content, line, output)


def _commands(transcript, line):
    """A command follows `$ `, and goes on over the indented lines below it."""
    assert transcript.startswith("$ "), f"line {line}: a console block begins with `$ `"
    for found in re.finditer(r"^\$ (.*\n(?: .*\n)*)((?:(?!\$ ).*\n)*)", transcript, re.M):
        yield Example("sh", found[1], line + transcript.count("\n", 0, found.start()), found[2])


def links(page):
    """The targets of the links and images that lead to files of the repository."""
    for token in _tokens(page):
        for child in token.children or ():
            target = child.attrs.get("href") or child.attrs.get("src")
            if target and "://" not in target:
                yield target


def anchors(page):
    """As GitHub makes them of the headings."""
    tokens, seen = _tokens(page), Counter()
    for opening, heading in pairwise(tokens):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            slug = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1


def broken_links(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    return [link for link in dict.fromkeys(links(page)) if not resolves(link)]
