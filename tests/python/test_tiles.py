"""Images in the runtime, given as tiles: scheduling, reuse and the door."""

import hashlib
import select

import numpy as np
import pytest
from support.ranks import ranks_on
from support.vision_models import write_internvl, write_qwen_vl

from turbo import Engine, _core
from turbo.errors import RequestError

WRITERS = {"internvl": write_internvl, "qwen": write_qwen_vl}
PLACEHOLDER = 7


@pytest.fixture(scope="module", params=WRITERS)
def folder(request, tmp_path_factory):
    return WRITERS[request.param](tmp_path_factory.mktemp(request.param)).folder


def start(folder, **fields):
    return Engine(folder, **{"device": "cpu", "threads": 2, "session_len": 512, "cache_tokens": 2048} | fields)


def question(engine, picture, words=0, **fields):
    """Three tiles of a picture between text, whose last token begins a page. Another picture differs by a bit."""
    images = engine._runtime.spec.vision.images
    height, width = (images.tile, images.tile) if images.tile else (5 * images.token_side, 8 * images.token_side)
    tokens = height * width // images.token_side**2
    prompt, tiles = [10 + index % 50 for index in range((1 - 3 * tokens) % 64)], []
    for index in range(3):
        pixels = np.random.default_rng(index).integers(256, size=(height, width, 3), dtype=np.uint8)
        pixels[0, 0, 0] ^= picture
        tiles.append(_core.Tile(pixels, len(prompt), hashlib.sha256(pixels).digest()))
        prompt += [PLACEHOLDER] * tokens
    request = _core.Request()
    request.prompt, request.tiles = [*prompt, *range(20 + words, 90 + words)], tiles
    for name, value in ({"max_new_tokens": 70, "logprobs": 1} | fields).items():
        setattr(request, name, value)
    return request


def answers(engine, *requests):
    """The logprobs of each, which name its tokens too."""
    outbox = _core.Outbox()
    found = {engine._runtime.submit(request, outbox): [] for request in requests}
    left = len(found)
    while left:
        assert select.select([outbox], [], [], 120)[0]
        for update in outbox.take():
            assert not update.error
            found[update.request] += update.logprobs
            left -= update.finish_reason is not None
    return list(found.values())


@pytest.mark.parametrize("tp", [1, 2])
def test_an_answer_is_the_same_alone_in_any_chunks_and_after_preemption(folder, tp):
    with start(folder, tp=tp, enable_prefix_caching=False) as engine:
        requests = [question(engine, picture, words, max_new_tokens=250) for picture in (0, 1) for words in (0, 1)]
        alone = [answers(engine, request)[0] for request in requests]
        pages = engine._runtime.plan.state_blocks + 2 * (len(requests[0].prompt) // 64 + 2)  # two start, but cannot end
    assert alone[0] != alone[2]
    with start(folder, tp=tp, max_prefill_token_num=7, cache_tokens=64 * pages) as engine:
        assert answers(engine, *requests) == alone
        stats = engine._runtime.stats()
        assert stats.preemptions > 0 and stats.pages_in_use == 0


def test_a_second_question_encodes_nothing_and_a_similar_picture_shares_nothing(folder):
    with start(folder) as engine:
        expected = answers(engine, question(engine, 0, words=1))
    with start(folder) as engine:
        answers(engine, question(engine, 0))
        assert answers(engine, question(engine, 0, words=1)) == expected
        assert engine._runtime.stats().encoded_tiles == 3
        assert answers(engine, question(engine, 1, words=1)) != expected
        assert engine._runtime.stats().encoded_tiles == 6


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.ranks)])
def test_a_step_of_one_image_token_and_the_steps_after_it_agree_with_a_lone_cpu(folder, device, tp):
    """On a card those have the shape of a graph, which knows no embeddings but must shift RoPE."""

    def ending_in_a_picture(engine):
        request = question(engine, 0, max_new_tokens=4, logprobs=0, logit_bias={30: 100})
        request.prompt = request.prompt[:-70]
        return [entry[30] for entry in answers(engine, request)[0]]

    with start(folder) as engine:
        expected = ending_in_a_picture(engine)
    with start(folder, max_batch_size=2, **ranks_on(device, tp)) as engine:
        for _ in range(2):  # the second time, all but its last token is cached
            assert ending_in_a_picture(engine) == pytest.approx(expected, abs=0.05)
        assert engine._runtime.stats().encoded_tiles == 3


def test_placeholders_are_not_penalized(folder):
    """With the id of the likeliest token as their own, that token must still win."""
    with start(folder) as engine:
        request = question(engine, 0, logits=True)
        outbox = _core.Outbox()
        engine._runtime.submit(request, outbox)
        select.select([outbox], [], [], 120)
        logits = outbox.take()[0].logits[-1, : engine._runtime.token_limit]
        unseen = [token for token in np.argsort(-logits) if token not in request.prompt]
        assert logits[unseen[0]] > 0
        request = question(engine, 0, max_new_tokens=1, logprobs=0, repetition_penalty=1e6)
        request.prompt = [int(unseen[0]) if token == PLACEHOLDER else token for token in request.prompt]
        assert list(answers(engine, request)[0][0]) == [unseen[0]]


def test_a_bad_tile_is_refused_by_name_and_others_go_on(folder):
    pixels, digest = np.zeros((5, 7, 3), np.uint8), bytes(32)
    for bad in (pixels[:, ::2], pixels[..., :2].copy(), pixels[0], pixels.astype(np.float32), "picture"):
        with pytest.raises(RequestError, match=r"^pixels: expected a contiguous array of uint8"):
            _core.Tile(bad, 0, digest)
    with pytest.raises(RequestError, match=r"^digest: expected 32 bytes"):
        _core.Tile(pixels, 0, b"short")
    with start(folder) as engine:
        request = question(engine, 0)
        request.tiles = [_core.Tile(pixels, 0, digest, 2)]
        with pytest.raises(RequestError, match=r"^image 3: expected .* pixels, found 7x5"):
            answers(engine, request)
        good = question(engine, 0)
        assert answers(engine, good)[0]
    with start(folder, language_model_only=True) as engine, pytest.raises(RequestError, match="takes no images"):
        answers(engine, good)
