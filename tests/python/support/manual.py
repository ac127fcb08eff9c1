"""The README and the pages under docs/, as a Markdown parser sees them."""

import functools
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

ROOT = Path(__file__).resolve().parents[3]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


class Command(NamedTuple):
    page: Path
    words: tuple[str, ...]  # without the variables that are set before it

    def __str__(self):
        return f"{self.page.name}: {' '.join(self.words)}"


@functools.cache
def _tree(page):
    return SyntaxTreeNode(MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8")))


def nodes(page, *types):
    return [node for node in _tree(page).walk() if node.type in types]


def blocks(page, language):
    return [node.content for node in nodes(page, "fence") if node.info == language]


def anchors(page):
    """As GitHub makes them of headings."""
    titles = ("".join(part.content for part in node.walk() if not part.children) for node in nodes(page, "heading"))
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def _shell_lines(page):
    """Those of indented and `sh` blocks, a transcript's after `$ `, a unit file's ExecStart, and pip's in any place."""
    for node in nodes(page, "code_block", "fence", "code_inline"):
        text = node.content.replace("\\\n", " ")
        if node.type == "code_inline":
            yield from re.findall(r"^pip .*", text)
        elif node.type == "code_block" or node.info in ("sh", "bash"):
            yield from text.splitlines()
        else:
            yield from re.findall(r"^(?:\$ |ExecStart=\S*/)(.*)", text, re.MULTILINE)


def commands(*programs):
    """Every command of the manual that runs one of these."""
    found = []
    for page in PAGES:
        for line in _shell_lines(page):
            for part in re.split(r"&&| \| ", line):
                part = re.sub(r"^\s*([A-Z_]+=\S*\s+)*", "", part).replace("python -m turbo.convert", "turbo convert")
                if part.partition(" ")[0] in programs:
                    found.append(Command(page, tuple(shlex.split(part.removesuffix("&"), comments=True))))
    assert found, programs
    return list(dict.fromkeys(found))
