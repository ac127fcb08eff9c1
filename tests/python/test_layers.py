"""Includes and imports point one way."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RUNTIME, PACKAGE = ROOT / "src" / "turbo", ROOT / "python" / "turbo"

# Each may use itself and those before it.
CPP_LAYERS = ["core", "ops", "check", "backends", "weights", "cache", "models", "engine", "bindings"]
PYTHON_LAYERS = [
    *("errors", "_core", "files", "convert", "_fields", "config", "_sampling", "text", "vl"),
    *(
        "_cards",
        "_room",
        "_device",
        "_plan_table",
        "_plan",
        "_guide",
        "_runtime",
        "_reply",
        "_request",
        "_inbox",
        "engine",
        "_score",
        "pipeline",
        "serve",
        "cli",
        "__init__",
        "__main__",
    ),
]


def includes():
    """Each file under src/turbo and a header that it includes, as paths from there."""
    files = [file for file in RUNTIME.rglob("*") if file.suffix in (".h", ".cpp", ".cuh", ".cu", ".inc")]
    assert files
    for file in files:
        for header in re.findall(r'^\s*#\s*include\s*"([^"]+)"', file.read_text(), re.MULTILINE):
            path = ROOT / "src" / header if header.startswith("turbo/") else (file.parent / header).resolve()
            if path.is_file():
                yield file.relative_to(RUNTIME), path.relative_to(RUNTIME)


def imports():
    """Each module of the package and one of its own that it imports, as paths from the package."""
    for file in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{file}: a relative import"
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    package, *parts = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".").split(".")
                    if package == "turbo":
                        yield file.relative_to(PACKAGE).with_suffix(""), module_of(parts)


def module_of(parts):
    path = Path(*parts)
    if parts and any((PACKAGE / path).with_suffix(suffix).is_file() for suffix in (".py", ".pyi")):
        return path
    return path / "__init__" if (PACKAGE / path).is_dir() else module_of(parts[:-1])


def check_one_way(edges, layers):
    edges = list(edges)
    assert [(a, b) for a, b in edges if layers.index(b.parts[0]) > layers.index(a.parts[0])] == []
    graph = graphlib.TopologicalSorter()
    for user, used in edges:
        graph.add(user, used)
    graph.prepare()  # raises for a cycle within a layer


def test_includes_point_one_way():
    check_one_way(includes(), CPP_LAYERS)


def test_imports_point_one_way():
    check_one_way(imports(), PYTHON_LAYERS)


def test_only_the_factory_names_a_back_end():
    back_ends = [Path("backends/cpu"), Path("backends/cuda"), Path("ops/reference")]
    users = {
        str(file)
        for file, header in includes()
        for back_end in back_ends
        if header.is_relative_to(back_end) and not file.is_relative_to(back_end)
    }
    assert users == {"backends/factory.cpp", "check/rig.cpp"}  # the second opens the reference
