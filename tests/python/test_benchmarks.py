"""The tools that time and stress a GPU, on the CPU and with tiny models, so that none fails when a card is at hand."""

import re
import sys
from pathlib import Path

import benchmark_vision
import pytest
from card_limits import Card
from support.drafts import write_with_head
from support.engines import run
from support.vision_models import write_internvl

TOOLS = Path(benchmark_vision.__file__).parent


def tool(name, *arguments):
    result = run([sys.executable, TOOLS / name, *map(str, arguments)])
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def internvl(tmp_path_factory):
    return write_internvl(tmp_path_factory.mktemp("internvl"), max_position_embeddings=8192).folder


def test_the_first_token_about_a_picture_is_timed_though_a_peer_fails(internvl, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(benchmark_vision, "measure_card", lambda: Card("A card", 1e9, 1e9))
    assert not benchmark_vision.compare(["vllm", "turbo"], str(internvl), repeats=1)
    assert re.search(
        r"\| vllm \| failed \|\n\| turbo \| \d+ \| [\d.]+ \|  \| .* \+ .* \+ .*% \|", capsys.readouterr().out
    )


def test_the_largest_pictures_are_answered_beside_a_stream_of_text(internvl):
    load = ["--clients=3", "--new-tokens=8", "--max-image-pixels=120000"]
    output = tool("stress_vision.py", internvl, "--device=cpu", "--threads=1", *load)
    assert "3 JPEGs of 400 x 300 pixels" in output and "ok     3 of 3 prompts" in output


def test_a_step_with_the_heads_drafts_is_timed(tmp_path):
    model = write_with_head(tmp_path, max_position_embeddings=1024).folder
    output = tool("benchmark_speculation.py", "mtp", model, "--device=cpu", "--threads=1", "--context=8", "--repeats=1")
    assert re.search(r"With \d+\.\d MTP drafts a step: .* plain steps", output)
