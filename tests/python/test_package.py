"""What the installed package holds, and how little it needs."""

import ast
import re
from pathlib import Path

from support import servers
from support.agents import regex_format
from support.engines import python, run
from support.hosts import data_url
from support.vision_models import picture, question, write_smolvlm

import turbo
from turbo import _core

EXTRAS = ("auto_round", "modelscope_hub", "ray", "safetensors", "torch", "transformers")
# Each would add a tenth of a second or more to every start.
SLOW = ("fastapi", "httpx", "huggingface_hub", "PIL.Image", "pydantic", "uvicorn")


def test_it_ships_its_types_and_its_page():
    package = Path(turbo.__file__).parent
    assert [name for name in ("py.typed", "_core.pyi", "serve/page.html") if not (package / name).is_file()] == []


def test_the_extensions_stub_has_its_parameters():
    """stubtest checks the rest, but cannot read pybind11's signatures, which are in the docstrings."""

    def functions(stub, bound):
        for node in stub.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                yield from functions(node, getattr(bound, node.name))
            elif isinstance(node, ast.FunctionDef) and callable(function := getattr(bound, node.name)):
                yield node, function.__doc__.partition("\n")[0]

    stubs = functions(ast.parse(Path(_core.__file__).with_name("_core.pyi").read_text()), _core)
    named = [(stub, signature) for stub, signature in stubs if "**kwargs" not in signature]
    assert named
    assert [
        (stub.name, signature)
        for stub, signature in named
        if [each.arg for each in stub.args.args + stub.args.kwonlyargs] != re.findall(r"(?:\(|, )(\w+): ", signature)
    ] == []


def test_neither_importing_it_nor_its_command_loads_a_heavy_library():
    result = run(python("import sys, turbo.cli; print(*sys.modules)"))
    assert "turbo.engine" in result.stdout.split(), result.stderr
    assert {*EXTRAS, *SLOW} & set(result.stdout.split()) == set()


def test_serving_needs_no_torch_and_no_other_extra(tmp_path):
    program = f"import sys; sys.modules |= dict.fromkeys({EXTRAS}); from turbo.cli import main; sys.exit(main())"
    model = write_smolvlm(tmp_path / "model", dtype="bfloat16").folder
    with servers.command(tmp_path / "log", model, "--device", "cpu", program=("-c", program)) as client:
        messages = question(data_url(picture(40, 30)))
        reply = client.ask("/v1/chat/completions", messages=messages, response_format=regex_format("yes|no"))
    assert reply["choices"][0]["message"]["content"] in ("yes", "no")
