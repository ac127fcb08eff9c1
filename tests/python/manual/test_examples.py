"""The manual's commands and programs. Small random models stand in for those that it names.

A command that needs a card, a large model or a cluster is only parsed, by its program's own parser.
"""

import argparse
import io
import re
import runpy
import shutil
import sys

import pytest
from support import servers
from support.agents import template, write_agent
from support.checkpoints import edit_json, edit_tensors, write_checkpoint, write_json
from support.manual import PAGES, ROOT, blocks, commands
from support.real_configs import CONFIGS
from support.vision_models import write_smolvlm

import turbo
from turbo.cli import _parser, _with_dashes, main, serve
from turbo.cli.flags import engine_config, given_fields
from turbo.convert import families
from turbo.serve.settings import ServerConfig

TEXT, VISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
ADDRESS = "http://127.0.0.1:23333"
TURBO = commands("turbo")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with the files that the manual names. A model's folder wins over its hub id."""
    home = tmp_path_factory.mktemp("home")
    write_agent(home / TEXT, template())
    write_smolvlm(home / VISION, max_position_embeddings=1024)
    (home / "MODEL").symlink_to(home / TEXT)
    for command in TURBO:
        for word in command.words:
            if (name := word.rpartition("/")[2]) in CONFIGS and not word.startswith("/"):
                (home / word).mkdir(parents=True, exist_ok=True)
                write_json(home / word / "config.json", CONFIGS[name])
    shutil.copy(ROOT / "tests/python/photographs/cat.jpg", home)
    return home


@pytest.fixture(autouse=True)
def at_home(home, monkeypatch):
    monkeypatch.chdir(home)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def parsed(command):
    return _parser().parse_args(serve.with_mode(_with_dashes(command.words[1:])))


def runnable(*names):
    """Each once, of those with a small model that need nothing else."""
    needs_more = {"--tp", "--pp", "--replicas", "--ray-address", "--proxy-url", "--ssl", "awq"}
    small = (each for each in TURBO if each.words[1] in names and {TEXT, VISION, "MODEL"} & set(each.words))
    return list({each.words: each for each in small if needs_more.isdisjoint(each.words)}.values())


@pytest.mark.parametrize("command", TURBO, ids=str)
def test_commands_parse_and_their_settings_are_valid(command):
    args = parsed(command)
    if hasattr(args, "backend"):  # it takes an engine's flags
        engine_config(args)
        ServerConfig(**given_fields(args, ServerConfig))
    assert args.run.__module__.startswith("turbo.")


@pytest.mark.parametrize("command", runnable("chat", "bench", "convert"), ids=str)
def test_commands_run(command, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n\nexit\n"))
    brief = ["--max-new-tokens", "8"] if command.words[1] == "chat" else []
    brief += [] if command.words[1] == "convert" else ["--threads", "1"]
    assert main([*command.words[1:], *brief]) == 0, capsys.readouterr().err


@pytest.mark.parametrize("command", runnable("serve"), ids=str)
def test_servers_start_and_answer(command, tmp_path):
    with servers.command(tmp_path / "log", *command.words[2:], "--threads", "1") as client:
        reply = client.ask("/v1/completions", prompt="Hi", max_tokens=2, ignore_eos=True)
    assert reply["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize("command", [each for each in TURBO if each.words[1] == "plan"], ids=str)
def test_plans_fit_or_print_what_the_page_shows(command, capsys, home):
    if not (home / parsed(command).model).exists():
        pytest.skip("support/real_configs.py lacks this model")
    status, printed = main(command.words[1:]), capsys.readouterr()
    prompt = f"$ {' '.join(command.words)}\n"
    shown = [block.removeprefix(prompt) for block in blocks(command.page, "") if block.startswith(prompt)]
    assert shown or status == 0, printed.err
    assert set("".join(shown).splitlines()) - {"...", *(printed.out + printed.err).splitlines()} == set()


class ParsedError(Exception):
    pass


@pytest.mark.parametrize("command", [each for each in commands("python") if "tools/" in each.words[1]], ids=str)
def test_the_tools_take_their_arguments(command, monkeypatch):
    """A tool is stopped once its parser has finished. What some leave over, they pass to a server."""
    parse = argparse.ArgumentParser.parse_known_args

    def parse_and_stop(*arguments):
        raise ParsedError(*parse(*arguments)[1])

    tool = ROOT / command.words[1]
    with monkeypatch.context() as patch, pytest.raises(ParsedError) as stopped:
        patch.setattr(sys, "argv", list(command.words[1:]))
        patch.setattr(argparse.ArgumentParser, "parse_known_args", parse_and_stop)
        runpy.run_path(str(tool), run_name="__main__")
    if stopped.value.args:
        assert "parse_known_args" in tool.read_text(), stopped.value.args
        _parser().parse_args(["serve", "MODEL", *stopped.value.args])


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_programs_run(page):
    """A page's programs share their names. They find an `engine`, and a server of the first model that it names."""
    model = VISION if re.search(f"{TEXT}|{VISION}|$", page.read_text(encoding="utf-8"))[0] == VISION else TEXT
    with (
        turbo.Engine(model, threads=1) as engine,
        servers.serving(engine, max_new_tokens=8) as client,
    ):
        names = {"engine": engine}
        for program in blocks(page, "python"):
            exec(compile(program.replace(ADDRESS, client.url), f"a program of {page.name}", "exec"), names)


def test_the_example_of_a_family_gives_the_logits_of_the_llama_that_it_renames(tmp_path, monkeypatch):
    def logits():
        with turbo.Engine(folder, threads=1) as engine:
            return engine.logits([1, 2, 3]).tolist()

    folder = write_checkpoint(tmp_path, attention_bias=True).folder
    expected, names = logits(), {}
    exec(blocks(ROOT / "docs/extending.md", "python")[0], names)
    monkeypatch.setattr(families, "FAMILIES", (names["ALPACA"],))
    edit_json(folder / "config.json", architectures=["AlpacaForCausalLM"], model_type="alpaca", attention_bias=None)
    edit_tensors(folder / "model.safetensors", lambda all_: all_.update({"output.weight": all_.pop("lm_head.weight")}))
    assert logits() == expected
