"""Images through Engine, pipeline and `turbo chat`."""

import asyncio
import io
import sys

import numpy as np
import pytest
from support.engines import answer, is_idle
from support.hosts import data_url, hosting, saved, trickle
from support.vision_models import picture, question, write_internvl, write_qwen_vl

import turbo
from turbo.cli import main

SMALL = {"device": "cpu", "threads": 1, "session_len": 512, "max_batch_size": 4}
SHORT = turbo.GenerationConfig(max_new_tokens=4, logprobs=1)
FIRST, SECOND = picture(90, 60), picture(40, 50)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_internvl(tmp_path_factory.mktemp("internvl")).folder


@pytest.fixture(scope="module")
def pipe(folder):
    with turbo.pipeline(folder, vision_config=turbo.VisionConfig(max_batch_size=8), **SMALL) as pipe:
        yield pipe


def outcome(reply):
    assert reply.error_message is None
    return reply.input_token_len, reply.logprobs


def test_a_pair_is_a_message_whichever_way_its_images_are_given(pipe, tmp_path):
    FIRST.save(path := tmp_path / "a.PNG")
    expected = outcome(pipe(question(FIRST, text="Hi"), SHORT))
    assert expected != outcome(pipe((SECOND, "Hi"), SHORT))
    with hosting({"/a": saved(FIRST)}) as host:
        for image in (FIRST, [FIRST], (FIRST,), path, str(path), saved(FIRST), data_url(FIRST), host.url + "/a"):
            assert outcome(pipe((image, "Hi"), SHORT)) == expected
            assert outcome(pipe(("<IMAGE_TOKEN>\nHi", image), SHORT)) == expected
    assert len(pipe(("Hi", "there"), SHORT)) == 2


def test_the_part_of_a_pair_that_is_most_like_an_image_is_its_image(pipe, tmp_path):
    (path := tmp_path / "upload").write_bytes(saved(FIRST))
    text = "What is in cat.png"
    for image in (str(path), path.as_uri(), data_url(FIRST).replace("image/png", "")):
        assert outcome(pipe((image, text), SHORT)) == outcome(pipe(question(FIRST, text=text), SHORT))
        assert outcome(pipe((text, image), SHORT)) == outcome(pipe((text, FIRST), SHORT))
    assert "IMG_1.HEIC) cannot be read" in pipe(("Hi", "IMG_1.HEIC"), SHORT).error_message


def test_a_tuple_of_two_prompts_is_a_batch(pipe):
    for other in ([1, 2], (1, 2), range(1, 3), np.array([1, 2]), question(text="there")):
        for prompts in (("Hi", other), (other, "Hi")):
            assert list(map(outcome, pipe(prompts, SHORT))) == list(map(outcome, pipe(list(prompts), SHORT)))


def test_a_bad_image_loses_no_other_row(pipe, monkeypatch):
    rows = [("a", FIRST), ("b", "missing.png"), "c", ("d", [FIRST, SECOND]), ("e", 7)]
    replies = pipe(rows, SHORT)
    assert [reply.error_code for reply in replies] == [None, "invalid_request", None, None, "invalid_request"]
    assert "missing.png" in replies[1].error_message
    assert outcome(replies[3]) == outcome(pipe(rows[3], SHORT))

    monkeypatch.setattr("turbo.engine._WINDOW_IMAGE_BYTES", 1)  # so a row with an image ends before the next begins
    order = [piece.index for piece in pipe.stream_infer([("a", FIRST)] * 3, gen_config=SHORT)]
    assert order == sorted(order)


def test_a_chat_keeps_its_images_and_encodes_each_once(pipe):
    first, second = picture(200, 100, seed=1), picture(50, 50, seed=1)
    before = pipe._engine.stats().encoded_tiles
    session = pipe.chat((first, "Look." * 20), gen_config=SHORT)
    pipe.chat((second, "And?"), session, SHORT)
    assert pipe._engine.stats().encoded_tiles - before == 3 + 1
    said = {"role": "assistant", "content": session.history[0][1]}
    messages = [*question(first, text="Look." * 20), said, *question(second, text="And?")]
    assert outcome(session.response) == outcome(pipe(messages, SHORT))


def test_a_hybrid_resumes_from_its_snapshots_past_images(tmp_path):
    folder, large = write_qwen_vl(tmp_path).folder, picture(256, 256)
    first = question(large, text="Look." * 30)
    prompts = [first, [*first, {"role": "assistant", "content": "Yes"}, *question(large, FIRST)], question(large)]
    with turbo.Engine(folder, **SMALL) as engine, turbo.Engine(folder, enable_prefix_caching=False, **SMALL) as plain:
        replies = [answer(engine, prompt, gen_config=SHORT) for prompt in prompts]
        assert list(map(outcome, replies)) == list(map(outcome, plain.infer(prompts, SHORT)))
    assert [reply.cached_tokens for reply in replies] == [0, 192, 64]


def test_cancelling_a_stream_stops_its_download(pipe):
    async def leave(host):
        task = asyncio.ensure_future(anext(pipe._engine.astream_infer(question(host.url + "/slow"))))
        while not host.requests:
            await asyncio.sleep(0.002)
        task.cancel()

    with hosting({"/slow": trickle(b".", 0.01)}) as host:
        asyncio.run(leave(host))
        assert host.hung_up.wait(5)
    assert is_idle(pipe._engine)


def test_a_model_that_takes_no_images_says_why(folder, tiny):
    for model, fields, cause in ((tiny, {}, "no encoder"), (folder, {"language_model_only": True}, "model-only")):
        with turbo.Engine(model, **SMALL, **fields) as engine:
            with pytest.raises(turbo.RequestError, match=rf"messages\[0\]\.content\[0\].*{cause}"):
                engine.stream_infer(question(FIRST))
            assert answer(engine, "Hi", max_new_tokens=1).token_ids


def test_a_picture_that_is_one_tile_leaves_the_context_room_for_text(tmp_path):
    with turbo.Engine(write_qwen_vl(tmp_path, most_pixels=2**24).folder, **SMALL | {"session_len": 256}) as engine:
        assert 200 < answer(engine, question(picture(1000, 1000)), max_new_tokens=1).input_token_len < 256


def test_the_chat_command_attaches_images(folder, pipe, tmp_path, capsys, monkeypatch):
    FIRST.save(path := tmp_path / "my cat.png")
    flags = ["chat", str(folder), "--device", "cpu", "--threads", "1", "--temperature", "0", "--max-new-tokens", "4"]
    session = pipe.chat((FIRST, "Hi"), gen_config=SHORT)
    pipe.chat("More", session, SHORT)
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"/image missing.png\n\n/image '{path}'\nHi\n\nMore\n"))
    assert main(flags) == main([*flags, "--prompt", f"/image {path}\nHi"]) == 0
    out, err = capsys.readouterr()
    assert out == "".join(session.history[turn][1] + "\n" for turn in (0, 1, 0))
    assert "missing.png) cannot be read" in err
