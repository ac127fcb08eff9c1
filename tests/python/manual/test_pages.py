"""What the manual points at exists: pages, headings, files, flags, extras and build options."""

import argparse
import json
import re
from urllib.parse import unquote, urlsplit
from xml.etree import ElementTree

import plot_speed
import pytest
from support.manual import PAGES, ROOT, anchors, blocks, commands, nodes

from turbo.cli import _parser

SOURCES = [str(path) for top in ("src", "python", "tests", "tools") for path in (ROOT / top).rglob("*")]

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def links(page):
    urls = (urlsplit(node.attrs.get("href") or node.attrs["src"]) for node in nodes(page, "link", "image"))
    return [((page.parent / url.path).resolve() if url.path else page, url.fragment) for url in urls if not url.scheme]


@each_page
def test_links_lead_to_files_and_headings(page):
    assert [
        f"{target.name}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and unquote(anchor) not in anchors(target))
    ] == []


def test_the_readme_lists_every_page():
    readme, *others = PAGES
    assert set(others) - {target for target, _ in links(readme)} == set()


@each_page
def test_source_files_that_are_named_exist(page):
    named = (node.content for node in nodes(page, "code_inline"))
    named = [name for name in named if re.fullmatch(r"[\w/]+\.(py|h|cpp|cu|cuh)", name)]
    assert [name for name in named if not any(source.endswith("/" + name) for source in SOURCES)] == []


@each_page
def test_flags_that_are_named_exist(page):
    (subcommands,) = (action for action in _parser()._actions if isinstance(action, argparse._SubParsersAction))
    known = {flag for parser in subcommands.choices.values() for flag in parser._option_string_actions}
    known |= {flag for tool in ROOT.glob("tools/*.py") for flag in re.findall(r'"(--[\w-]+)"', tool.read_text())}
    spans = (node.content for node in nodes(page, "code_inline") if node.content.startswith(("--", "turbo ")))
    assert {flag for span in spans for flag in re.findall(r"(?<![\w-])--[a-z][a-z-]*", span)} - known == set()


@each_page
def test_json_examples_are_json(page):
    for block in blocks(page, "json"):
        assert isinstance(json.loads(block), dict | list)


@pytest.mark.parametrize("command", commands("pip", "cmake"), ids=str)
def test_install_commands_name_real_extras_and_options(command):
    line, project = " ".join(command.words), (ROOT / "pyproject.toml").read_text()
    extras = re.findall(r"\n(\w+) = \[", project.partition("optional-dependencies]")[2].partition("\n[")[0])
    options = re.findall(r"^(?:set|option)\((TURBO_\w+)", (ROOT / "CMakeLists.txt").read_text(), re.MULTILINE)
    assert {extra for group in re.findall(r"\[([a-z,]+)\]", line) for extra in group.split(",")} <= set(extras)
    assert set(re.findall(r"TURBO_\w+", line)) <= set(options)


def test_a_failed_build_prints_the_readmes_toolchain():
    (create,) = (command for command in commands("conda") if command.page == PAGES[0] and "create" in command.words)
    assert " ".join(create.words) in (ROOT / "cmake" / "ChooseCuda.cmake").read_text()


def test_the_plot_is_current():
    page = plot_speed.PAGE
    drawn = plot_speed.draw(page.read_text(encoding="utf-8"))
    assert page.with_name(plot_speed.PICTURE).read_text(encoding="utf-8") == drawn, "run tools/plot_speed.py"


def test_the_plot_reads_what_the_benchmark_prints():
    table = """
| Tokens a second | decode | prefill | start, s | first tokens |
|---|---|---|---|---|
| the limit | 170 | 9,000 | | |
| turbomind | 50 (1.00x, 29%) | 4,000 (1.00x, 44%) | 43 | [1, 2] |
| turbo:sm_75 | 100 (2.00x, 59%) | | 13 | [1, 2] |
"""
    page = f"## On a GPU\n![Speed](speed.svg)\n### A & B\n{table}\n## Elsewhere\n{table}"
    svg = ElementTree.fromstring(plot_speed.draw(page))
    assert [text.text for text in svg.findall("{*}text")] == [
        *("Speed", "A & B", "turbomind", "turbo, sm_75"),
        *("Decode", "50", "100", "Prefill", "4,000", "not measured"),
    ]
    half, whole, alone = (float(bar.get("width")) for bar in svg.findall("{*}rect")[1:])
    assert 2 * half == whole == alone
