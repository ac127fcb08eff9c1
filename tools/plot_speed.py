"""Draws docs/speed.svg from the GPU tables of docs/speed.md.

    python tools/plot_speed.py

A table is drawn if it is in the section "On a GPU" and has a column "Decode" or "Prefill", as those that benchmark.py
prints do. Its title is its first cell, or else the heading above it. The caption is the text of the page's link to
the picture.
"""

import argparse
import re
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

PAGE = Path(__file__).resolve().parents[1] / "docs" / "speed.md"
SECTION, PICTURE = "On a GPU", "speed.svg"

WIDTH, MARGIN, LABELS, ROW, BAR, FIGURE = 960, 16, 150, 22, 16, 58  # pixels; FIGURE is the room beside the longest bar
PEER, TURBO, OLDER_KERNELS = "#9aa3ad", "#0b66c3", "#7db7ee"


class Table(NamedTuple):
    title: str
    workloads: list[str]
    speeds: dict[str, list[float | None]]  # by engine, for each workload; None if it was not measured


def _text(node: SyntaxTreeNode) -> str:
    return "".join(map(_text, node.children)) if node.children else node.content


def _speed(cell: str) -> float | None:
    number = re.match(r"\d[\d,]*(\.\d+)?", cell)
    return float(number[0].replace(",", "")) if number else None


def _engine(label: str) -> str:
    return re.sub(r":(?=sm_)| with TURBO_ARCH=", ", ", label)


def tables(page: SyntaxTreeNode) -> Iterator[Table]:
    section = heading = ""
    for node in page.children:
        if node.type == "heading":
            heading = _text(node)
            section = heading if node.tag == "h2" else section
        if node.type != "table" or section != SECTION:
            continue
        (title, *names), *rows = ([_text(cell) for cell in row.children] for row in node.walk() if row.type == "tr")
        if not any(re.match("decode|prefill", name, re.IGNORECASE) for name in names):
            continue
        drawn = [index for index, name in enumerate(names) if not re.match("start|first tokens", name, re.IGNORECASE)]
        yield Table(
            heading if title in ("", "Tokens a second") else title,
            [names[index][:1].upper() + names[index][1:] for index in drawn],
            {
                _engine(label): [_speed(cells[index]) for index in drawn]
                for label, *cells in rows
                if label.lower() != "the limit"
            },
        )


def _label(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style and " " + style}>{escape(text)}</text>'


def _panels(table: Table, top: int) -> Iterator[str]:
    """A panel of bars for each workload, on a scale of its own that starts at zero."""
    yield _label(MARGIN, top, table.title, 'font-size="14" font-weight="bold"')
    width = (WIDTH - 2 * MARGIN - LABELS) / len(table.workloads)
    for row, engine in enumerate(table.speeds):
        yield _label(MARGIN, top + ROW * (row + 2), engine)
    for column, workload in enumerate(table.workloads):
        left = MARGIN + LABELS + column * width
        fastest = max(speeds[column] or 0 for speeds in table.speeds.values())
        yield _label(left, top + ROW, workload, 'fill="#57606a"')
        for row, (engine, speeds) in enumerate(table.speeds.items()):
            y, speed = top + ROW * (row + 2), speeds[column]
            if not speed:
                yield _label(left, y, "not measured", 'fill="#57606a" font-style="italic"')
                continue
            length = (width - FIGURE) * speed / fastest
            colour = PEER if not re.match(r"turbo\b", engine) else OLDER_KERNELS if "sm_" in engine else TURBO
            yield f'<rect x="{left:.0f}" y="{y - BAR + 4}" width="{length:.1f}" height="{BAR}" fill="{colour}"/>'
            yield _label(left + length + 4, y, f"{speed:,g}")


def draw(markdown: str) -> str:
    page = SyntaxTreeNode(MarkdownIt().enable("table").parse(markdown))
    captions = [_text(node) for node in page.walk() if node.type == "image" and node.attrs["src"] == PICTURE]
    found = list(tables(page))
    if not captions or not found:
        raise SystemExit(f'the page needs a link to {PICTURE}, and a table of speeds under "{SECTION}"')
    top, shapes = MARGIN + 12, [f"<title>{escape(captions[0])}</title>"]
    shapes += ['<rect width="100%" height="100%" fill="white"/>', _label(MARGIN, top, captions[0], 'font-size="14"')]
    for table in found:
        shapes += _panels(table, top + 36)
        top += 36 + ROW * (len(table.speeds) + 1)
    size = f'width="{WIDTH}" height="{top + MARGIN}" viewBox="0 0 {WIDTH} {top + MARGIN}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#1f2328">'
    return "\n".join([start, *shapes, "</svg>\n"])


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    PAGE.with_name(PICTURE).write_text(draw(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
