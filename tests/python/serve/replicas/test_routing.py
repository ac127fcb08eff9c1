"""Which replica a request goes to, and what each replica asks of a cluster."""

import json

import pytest

from turbo import DeviceError, EngineConfig, Error
from turbo.serve.replicas.placement import Machine, share_of
from turbo.serve.replicas.prefixes import Match, Prefixes
from turbo.serve.replicas.routing import Gist, Traffic, choose, gist_of

CHAT = "/v1/chat/completions"
SYSTEM = "Answer in rhyme. " * 100


def gist(path=CHAT, **body):
    return gist_of(path, json.dumps(body).encode())


def chat(*turns):
    return gist(messages=[{"role": "user", "content": turn} for turn in turns])


def traffic(load=0, *sent, batch=64, pages=1000):
    made = Traffic(batch, Prefixes(pages))
    for request in sent:
        with made.carrying(request):
            pass
    made.load = load
    return made


def chosen(request, *candidates):
    return candidates.index(choose(candidates, request))


@pytest.mark.parametrize(
    ("own", "other", "batch", "stays"),
    [(7, 0, 64, True), (8, 0, 64, False), (60, 40, 64, True), (70, 40, 64, False), (2, 0, 2, False)],
)
def test_a_conversation_stays_on_its_replica_until_that_is_overloaded(own, other, batch, stays):
    home = traffic(own, chat(SYSTEM, "Hi"), batch=batch)
    assert chosen(chat(SYSTEM, "Hi", "Hello", "Why?"), traffic(other, chat(SYSTEM, "Bye")), home) == stays


def test_a_shared_beginning_draws_requests_only_while_the_loads_are_close():
    first, second = chat(SYSTEM, "Hi"), chat(SYSTEM, "Bye")
    assert [chosen(second, traffic(0), traffic(load, first)) for load in (0, 1, 2)] == [1, 1, 0]
    assert chosen(chat("Be brief.", "Bye"), traffic(0), traffic(1, chat("Be brief.", "Hi"))) == 0  # less than a page


def test_the_next_best_cache_takes_over_from_an_overloaded_one():
    whole, part = traffic(20, chat(SYSTEM, "a" * 999)), traffic(1, chat(SYSTEM))
    assert chosen(chat(SYSTEM, "a" * 999, "b"), traffic(0), whole, part) == 2


def test_new_prompts_go_round_idle_replicas():
    replicas, order = [traffic() for _ in range(3)], []
    for request in map(chat, "abcdef"):
        order.append(chosen(request, *replicas))
        with replicas[order[-1]].carrying(request):
            pass
    assert order == [0, 1, 2, 0, 1, 2]


def claude_code(request, *turns):
    blocks = [{"type": "text", "text": turn} for turn in turns]
    blocks[-1]["cache_control"] = {"type": "ephemeral", "ttl": "1h"}
    system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={request}", SYSTEM)]
    return gist("/v1/messages", system=system, messages=[{"role": "user", "content": [block]} for block in blocks])


def picture(data, *turns):
    parts = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}]
    return gist(messages=[{"role": "user", "content": content} for content in (parts, *turns)])


@pytest.mark.parametrize(
    ("first", "second", "match"),
    [
        (claude_code(1, "Hi"), claude_code(2, "Hi", "Why?"), Match(len(SYSTEM) + 2, True)),
        (gist("/v1/responses", input="Hi"), gist("/v1/responses", input=[{"content": "Hi"}, "?"]), Match(2, True)),
        (gist("/generate", input_ids=[7] * 130), gist("/v1/completions", prompt=[7] * 200), Match(512, False)),
        (picture("A" * 9999), picture("A" * 9999, "Why?"), Match(1024, True)),
        (picture("A" * 9999), picture("A" * 9998 + "B"), Match()),
        (chat("Hi"), chat("Hi"), Match(2, False)),
        (gist(tools=[{"name": "a"}], messages="Hi"), gist(tools=[{"name": "b"}], messages="Hi"), Match()),
    ],
)
def test_prompts_match_as_far_as_the_model_reads_them_alike(first, second, match):
    assert traffic(0, first).prefixes.match(second.marks) == match


def test_a_prefix_is_forgotten_from_its_end_as_others_fill_the_cache():
    old = chat("a" * 2560)
    lengths = [traffic(0, old, chat("b" * size), pages=5).prefixes.match(old.marks).length for size in (1, 1024, 9999)]
    assert lengths == [9 * 256, 6 * 256, 0]
    assert traffic(0, old, pages=0).prefixes.match(old.marks) == Match()  # with no prefix caching


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"\xff", b'{"n": 0}', b'{"prompt": [-1, "a"]}', b'{"messages": [null, 1.5, true, [[]], {}]}']
)
def test_a_bad_body_is_left_for_a_replica_to_refuse(body):
    assert not gist_of(CHAT, body).marks


def test_every_reply_counts_as_load():
    assert gist("/v1/completions", prompt=["a", "b"], n=3, session_id="7")[1:] == (6, 7)
    assert gist("/v1/messages", n=3, session_id=7)[1:] == (1, None)  # which has neither field
    assert gist("/v1/encode", input=SYSTEM) == Gist()


MACHINES = [Machine("big", 16, 4), Machine("small", 6, 3)]


@pytest.mark.parametrize(
    ("count", "fields", "cpus", "gpus"),
    [
        (7, {}, 0, 1),
        (3, {"tp": 2}, 0, 2),
        (1, {"tp": 2, "pp": 2}, 0, 4),
        (7, {"tp": 2, "devices": [0, 0]}, 0, 1),
        (2, {"device": "cpu"}, 8, 0),
        (3, {"device": "cpu"}, 6, 0),
        (3, {"device": "cpu", "threads": 2}, 2, 0),
    ],
)
def test_a_replica_asks_for_its_own_cards_or_an_equal_part_of_the_cores(count, fields, cpus, gpus):
    share = share_of(EngineConfig(**fields), count, MACHINES, has_gpus=True)
    assert (share.cpus, share.gpus) == (cpus, gpus)
    assert (share.engine.device, share.engine.threads) == (("cuda", None) if gpus else ("cpu", cpus))


def test_too_little_room_is_refused_with_what_each_machine_has():
    with pytest.raises(DeviceError, match=r"--replicas 2 needs 4 GPUs .* room for 1: big has 4 free, small has 3 free"):
        share_of(EngineConfig(tp=2, pp=2), 2, MACHINES, has_gpus=True)
    with pytest.raises(DeviceError, match="needs 1 GPU on"):  # they are all taken, and the CPU is no fallback
        share_of(EngineConfig(), 1, [Machine("busy", 16, 0)], has_gpus=True)
    with pytest.raises(DeviceError, match=r"needs 1 CPU .* room for 22"):
        share_of(EngineConfig(), 23, MACHINES, has_gpus=False)
    with pytest.raises(Error, match="CUDA_VISIBLE_DEVICES"):
        share_of(EngineConfig(tp=2, devices=[2, 3]), 1, MACHINES, has_gpus=True)
