"""Tiles and prompts, against transformers' Pillow processors."""

import dataclasses
import random

import numpy as np
import pytest
from PIL import Image

from turbo.convert.images import BICUBIC, LANCZOS, ImageSettings
from turbo.vl.families import LAYOUTS
from turbo.vl.limits import Refusal
from turbo.vl.resize import cut_tiles, resized

INTERNVL = ImageSettings("internvl", 28, 56, 1, 12, True, BICUBIC)
QWEN = ImageSettings("qwen", 32, 0, 64**2, 256**2, False, BICUBIC)
IDEFICS3 = ImageSettings("idefics3", 32, 64, 256, 256, True, LANCZOS)
RAW = {"do_rescale": False, "do_normalize": False}


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 4), dtype=np.uint8)[..., :3])


def pictures():
    rng = random.Random(0)
    sizes = [(26, 28), (332, 27), (8000, 40), (40, 800), (56, 56), (112, 112), (79, 79), (80, 80), (960, 540), (4, 5)]
    return [noise(*size) for size in sizes + [(rng.randint(4, 500), rng.randint(4, 500)) for _ in range(25)]]


def lay_out(settings, size, /, most=16384, **options):
    return LAYOUTS[settings.family](settings, size, options, most)


def tiles(settings, picture, **options):
    """[tiles, 3, height, width]"""
    made = cut_tiles(picture, lay_out(settings, picture.size, **options), settings.resample)
    return np.stack([tile.values for tile in made]).transpose(0, 3, 1, 2)


def test_resizing_in_strips_changes_no_pixel():
    rng = random.Random(0)
    cases = [((960, 540), (896, 448)), ((960, 540), (960, 544)), ((600, 900), (100, 100)), ((2, 2), (700, 600))]
    cases += [tuple((rng.randint(300, 900), rng.randint(300, 900)) for _ in range(2)) for _ in range(12)]
    for size, wanted in cases:
        picture, resample = noise(*size), rng.choice([BICUBIC, LANCZOS])
        assert resized(picture, wanted, resample).tobytes() == picture.resize(wanted, resample).tobytes()


def test_a_large_tiles_digest_covers_every_strip():
    picture, settings = noise(800, 640), dataclasses.replace(QWEN, most=2**20)
    layout, digests = lay_out(settings, picture.size), set()
    for row in (0, 300, 639, 639):
        picture.putpixel((799, row), (1, 2, 3))
        ((values, digest),) = cut_tiles(picture, layout, BICUBIC)
        assert values.tobytes() == picture.tobytes()
        digests.add(digest)
    assert len(digests) == 3


@pytest.mark.parametrize("most", [12, 5])
def test_internvl(transformers, most):
    processor = transformers.GotOcr2ImageProcessorPil(size={"height": 56, "width": 56}, crop_to_patches=True, **RAW)
    for picture in pictures():
        expected = processor(picture, max_patches=most)["pixel_values"]
        np.testing.assert_array_equal(tiles(INTERNVL, picture, max_dynamic_patch=most), expected)


def test_qwen(transformers):
    size = {"shortest_edge": QWEN.least, "longest_edge": QWEN.most}
    processor = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=16, **RAW)
    for picture in pictures():
        expected, (tile,) = processor(picture), tiles(QWEN, picture)
        np.testing.assert_array_equal(processor.patchify(tile, 16, 2, 2)[0], expected["pixel_values"])
        assert lay_out(QWEN, picture.size).spelling.tile_tokens == np.prod(expected["image_grid_thw"]) // 4


@pytest.mark.parametrize(("edge", "splits"), [(256, True), (150, True), (64, True), (256, False)])
def test_idefics3(transformers, edge, splits):
    options = {"size": {"longest_edge": edge}, "do_image_splitting": splits}
    images = transformers.Idefics3ImageProcessorPil(max_image_size={"longest_edge": 64}, **options, **RAW)
    speller = object.__new__(transformers.Idefics3Processor)
    vars(speller).update(fake_image_token=IDEFICS3.opening, global_image_tag="<global-img>")
    vars(speller).update(image_token="<image>", image_seq_len=1)
    for picture in pictures():
        if picture.width > 64 * picture.height:  # transformers takes the few rows that are left for channels
            continue
        expected = images([[picture]], return_row_col_info=True)
        np.testing.assert_array_equal(tiles(IDEFICS3, picture, **options), expected["pixel_values"][0])
        assert lay_out(IDEFICS3, picture.size, **options).spelling.text == speller.replace_image_token(expected, 0)


@pytest.mark.parametrize("settings", [INTERNVL, QWEN, IDEFICS3], ids=lambda settings: settings.family)
def test_every_size_gets_tokens_and_no_tile_is_too_large(settings):
    rng = random.Random(0)
    for _ in range(2000):
        size, most = [round(65535 ** rng.random()) for _ in range(2)], rng.choice([4, 5, 17, 64, 1000])
        layout = lay_out(settings, size, most)
        assert layout.tiles == layout.spelling.text.count(settings.placeholder) > 0
        assert 0 < layout.spelling.tile_tokens == layout.tile[0] * layout.tile[1] / settings.token_side**2 <= most


def test_a_request_may_ask_for_more_or_less_detail():
    assert [lay_out(INTERNVL, (3000, 2000), detail=word).tiles for word in ("low", "auto", "high")] == [7, 7, 25]
    assert lay_out(INTERNVL, (3000, 2000), detail="high", max_dynamic_patch=1).tiles == 1
    assert lay_out(IDEFICS3, (3000, 2000), detail="low").tiles == 1
    assert lay_out(QWEN, (3000, 3000), max_pixels=128**2).tile == (128, 128)
    assert lay_out(QWEN, (10, 10), size={"shortest_edge": 128**2}).tile == (128, 128)
    for settings, options in (
        (INTERNVL, {"max_dynamic_patch": 10**9}),
        (QWEN, {"min_pixels": "9"}),
        (QWEN, {"size": 1}),
    ):
        with pytest.raises(Refusal, match=next(iter(options))):
            lay_out(settings, (10, 10), **options)
