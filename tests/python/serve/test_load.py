"""The load that crashed TurboMind, through the tools that users have: the command itself, over HTTP."""

import asyncio
import dataclasses
import math
import random
import re
import sys

import load_client
import numpy as np
import pytest
import stress_server
from load_client import BadReply, Client, Reply, Request
from server_process import api_server
from support.checkpoints import write_checkpoint
from support.engines import answer, run
from support.ranks import ranks_on


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """As small as four ranks allow, since hundreds of thousands of tokens go through it."""
    sizes = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 128, "head_dim": 32}
    folder = tmp_path_factory.mktemp("load")
    return str(write_checkpoint(folder, "qwen3", dtype="float16", max_position_embeddings=32768, **sizes).folder)


def test_a_thousand_requests_get_their_solo_answers_whoever_vanishes(model, capsys):
    assert stress_server.stress(*stress_server.parse([model, "--device", "cpu"]))
    output = capsys.readouterr().out
    assert "--tp 4 --session-len 32000" in output
    assert "0 of 2000 answers differ" in output
    first, second = re.findall(r"(\d+) requests complete and (\d+) vanished", output)
    assert first == ("1000", "0")
    assert int(second[1]) > 100  # the others of the 200 were answered before they could leave


@pytest.mark.ranks
@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
def test_four_cards_give_the_same_answers_under_load(model, device):
    """Small enough for a simulated card. The first three replies grow to four pages each, and the cache has seven."""
    cards = ["--devices", "0,0,0,0"] if ranks_on(device, 4)["devices"] else []
    load = ["--requests", "15", "--sample", "8", "--longest", "192", "--cache-tokens", "448", "--max-batch-size", "4"]
    assert stress_server.stress(*stress_server.parse([model, "--device", device, *cards, *load]))


def test_resident_memory_is_flat_over_ten_rounds(model):
    async def rounds(server):
        rng, sizes = random.Random(0), []
        await server.client.warm_up()
        for _ in range(10):
            requests = load_client.make_requests(300, 128, False, rng, cache_tokens=2048)
            mixed = [request._replace(stream=index % 2 == 0) for index, request in enumerate(requests)]
            replies = await stress_server.overload(server, load_client.with_vanishing(mixed, rng), math.inf, rng)
            after = await stress_server.settled_metrics(server)
            assert not any(reply.failed for reply in replies)
            assert after[stress_server.PAGES_IN_USE] == 0
            sizes.append(after["process_resident_memory_bytes"])
        return sizes

    # The cache and workspace become resident only as they are used, so they are small enough to fill at once.
    _, flags = stress_server.parse([model, "--device=cpu", "--cache-tokens=2048", "--max-prefill-token-num=64"])
    with api_server("turbo", model, flags) as server:
        sizes = asyncio.run(rounds(server))
    # A leak shows in every round. The kernel's huge pages come a few MiB at a time, in any one.
    assert np.median(np.diff(sizes[2:])) < 300 * 1024, sizes  # a KiB for each request
    assert sizes[-1] < 1.2 * sizes[0], sizes


def test_the_comparison_fails_for_anothers_answer_or_a_short_one(cpu_engine):
    def solo(prompt):
        reply = answer(cpu_engine, prompt, do_preprocess=False, max_new_tokens=40, ignore_eos=True)
        return Reply(Request(prompt, 40, False, wants_ids=True), [reply.text], reply.token_ids, outcome="complete")

    def verdicts(reply):
        checks = stress_server.check_sample(cpu_engine, [reply]) | stress_server.check_all(cpu_engine, [[reply]])
        return list(checks.values())

    mine, theirs = solo("These two end alike"), solo("Those two end alike")
    swapped = dataclasses.replace(theirs, request=mine.request)
    short = dataclasses.replace(mine, pieces=[mine.text[:-1]], token_ids=mine.token_ids[:-1])
    assert verdicts(mine) == [True, True]
    assert verdicts(swapped) == verdicts(short) == [False, False]
    assert verdicts(dataclasses.replace(short, outcome="vanished"))[1]
    assert not verdicts(dataclasses.replace(swapped, outcome="vanished"))[1]


@pytest.mark.parametrize(
    "line", [b": keep-alive", b'data: {"choices": [], "usage": {}}', b'data: {"error": {}}', b'{"choices": [', b"{}"]
)
def test_the_client_refuses_the_lines_that_lmdeploys_does(line):
    with pytest.raises(BadReply):
        load_client.read_line(line, Reply(Request("Hi", 1, True)))


@pytest.mark.parametrize("stream", [False, True])
def test_the_client_counts_a_refusal_as_a_failure(server, stream):
    reply = asyncio.run(Client(*server.address).ask(Request("x" * 600, 4, stream)))
    assert reply.failed
    assert "400" in reply.outcome


def test_the_clients_command_loads_a_running_server(server):
    flags = ["--port", str(server.address[1]), "--num-prompts", "20", "--longest", "64", "--request-rate", "1000"]
    result = run([sys.executable, load_client.__file__, *flags])
    assert (result.returncode, result.stdout.split(" in ")[0]) == (0, "20 requests complete and 0 vanished")
