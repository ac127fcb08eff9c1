"""A file becomes the picture that a person would see."""

import base64
import io
import random
import struct
import subprocess
import sys
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps
from support.hosts import data_url, saved

from turbo import RequestError
from turbo.vl import encode_image_base64, load_image
from turbo.vl.decode import measure

LOSSLESS = {"PNG": {}, "WEBP": {"lossless": True}, "BMP": {}, "TIFF": {}}
FORMATS = [*LOSSLESS, "JPEG", "GIF", "AVIF"]
COLOURS = [[[200, 30, 30], [30, 200, 30], [30, 30, 200]], [[250, 250, 250], [10, 10, 10], [200, 200, 30]]]
BLOCKS = Image.fromarray(np.array(COLOURS, np.uint8)).resize((96, 64), Image.Resampling.NEAREST)
GREY = Image.fromarray(np.arange(256, dtype=np.uint8).reshape(16, 16))


def distance(first, second):
    assert (first.mode, first.size) == ("RGB", second.size)
    return np.abs(np.asarray(first, int) - np.asarray(second.convert("RGB"))).mean()


def png_header(width, height):
    """A file that claims a size, and holds one row."""

    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    head = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", zlib.compress(b"\0\0")) + chunk(b"IEND", b"")


def test_importing_turbo_imports_no_image_library():
    check = "import sys, turbo; turbo.vl.load_image; assert not {'PIL', 'httpx'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_read(format):
    assert distance(load_image(saved(BLOCKS, format, **LOSSLESS.get(format, {}))), BLOCKS) <= 6 * (
        format not in LOSSLESS
    )


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_turned_upright_once(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(BLOCKS, format, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert measure(data) == upright.size == ((64, 96) if orientation > 4 else (96, 64))
    for source in (data, Image.open(io.BytesIO(data)), load_image(data)):
        assert distance(load_image(source), upright) == 0


def test_damaged_metadata_hides_no_picture():
    data = saved(BLOCKS, exif=b"Exif\0\0nonsense", icc_profile=b"nonsense")
    assert distance(load_image(data), BLOCKS) == 0


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "TIFF", "MPO", "AVIF"])
def test_the_first_frame_is_taken(format):
    data = saved(BLOCKS, format, save_all=True, append_images=[ImageOps.invert(BLOCKS)])
    assert Image.open(io.BytesIO(data)).n_frames == 2
    assert distance(load_image(data), BLOCKS) <= 6


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "PA", "RGBA", "CMYK", "YCbCr"])
def test_an_opaque_picture_in_any_mode_is_its_rgb_version(mode):
    image = BLOCKS.convert("P").convert("PA") if mode == "PA" else BLOCKS.convert(mode)
    assert distance(load_image(image), image) == 0
    if mode != "YCbCr":
        assert distance(load_image(saved(image, "TIFF")), image) == 0


def test_a_cmyk_jpeg_is_not_inverted():
    assert distance(load_image(saved(BLOCKS.convert("CMYK"), "JPEG", quality=95)), BLOCKS) < 2


def test_what_is_transparent_lies_on_white():
    black = Image.new("L", GREY.size)
    for image in (Image.merge("RGBA", [black] * 3 + [GREY]), Image.merge("LA", [black, GREY])):
        for source in (saved(image), image, image.convert(image.mode[:-1] + "a")):
            assert distance(load_image(source), ImageOps.invert(GREY)) == 0
    wide = Image.fromarray(np.asarray(GREY, np.uint16) * 257)
    keyed = [(GREY, "PNG", 0), (GREY.convert("P"), "GIF", 0), (GREY.convert("RGB"), "PNG", (0, 0, 0)), (wide, "PNG", 0)]
    for image, format, key in keyed:
        seen = load_image(saved(image, format, transparency=key))
        assert (seen.getpixel((0, 0)), seen.getpixel((1, 0))) == ((255, 255, 255), (1, 1, 1))


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [
        *(("<u2", 257, 0), (">u2", 256, 0), ("<u2", 1, 0), ("i4", 257, 0), ("i4", 1, 0), ("i4", 2**20, 0)),
        *(("i4", 10, -1000), ("f4", 1 / 255, 0), ("f4", 1, 0), ("f4", 257, 0), ("f4", 2 / 255, -1)),
    ],
)
def test_wide_values_keep_their_shades(dtype, scale, offset):
    image = Image.fromarray((np.asarray(GREY, float) * scale + offset).astype(dtype))
    assert distance(load_image(saved(image, "TIFF")), GREY) == 0


def test_values_that_are_not_finite_spoil_no_others():
    image = Image.fromarray(np.array([[np.nan, np.inf, -np.inf, 0.2]], np.float32))
    assert np.asarray(load_image(image))[0, :, 0].tolist() == [0, 255, 0, 51]


def test_a_bitmap_whose_fourth_bytes_are_all_zero_is_opaque():
    pixels = BLOCKS.transpose(Image.Transpose.FLIP_TOP_BOTTOM).tobytes("raw", "BGRX")
    masks = struct.pack("<4I", 0xFF0000, 0xFF00, 0xFF, 0xFF000000)
    header = (struct.pack("<IiiHHII16x", 124, *BLOCKS.size, 1, 32, 3, len(pixels)) + masks).ljust(124, b"\0")
    data = b"BM" + struct.pack("<III", 138 + len(pixels), 0, 138) + header + pixels
    assert Image.open(io.BytesIO(data)).getextrema()[3] == (0, 0)
    assert distance(load_image(data), BLOCKS) == 0


def test_a_jpeg_may_have_only_so_many_scans():
    data = saved(BLOCKS, "JPEG", progressive=True)
    assert distance(load_image(data), BLOCKS) <= 6
    with pytest.raises(RequestError, match=r"image 1 .*limit of 500 scans"):
        load_image(data[:-2] + data[data.rindex(b"\xff\xda") : -2] * 600 + data[-2:])


def test_a_colour_profile_is_applied(monkeypatch):
    monkeypatch.setattr("turbo.vl.parallel._STRIP_PIXELS", 1000)
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    stored = Image.merge("RGB", BLOCKS.split()[::-1])
    for image in (stored, stored.convert("RGBA"), stored.quantize()):
        assert distance(load_image(load_image(saved(image, icc_profile=swapped))), BLOCKS) < 1
    assert distance(load_image(saved(BLOCKS, icc_profile=srgb)), BLOCKS) == 0


def test_the_callers_image_is_left_alone():
    image = BLOCKS.convert("RGBA")
    image.info["note"] = "mine"
    load_image(image)
    assert (image.mode, image.info) == ("RGBA", {"note": "mine"})


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "BMP"])
def test_a_file_that_was_cut_short_shows_what_it_has(format):
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(128, 128, 3), dtype=np.uint8))
    data = saved(noise, format)
    middle = (0, 32, 128, 96)
    assert distance(load_image(data[:-128]).crop(middle), load_image(data).crop(middle)) == 0


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"\n<!DOCTYPE html><html>Sign in</html>", "is an HTML page"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "is a HEIC file"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "is not a JPEG, PNG"),
        *((saved(BLOCKS, format), "is not a JPEG, PNG") for format in ("PPM", "TGA", "ICO", "PCX")),
        (saved(BLOCKS, "JPEG")[:40], "cannot be decoded"),
        (saved(BLOCKS)[:45], "truncated"),
        (png_header(60_000, 60_000), "60000x60000 pixels, over the limit of 134217728 .--max-image-pixels"),
        (png_header(1, 10**8), "the limit for a side is 1 to 65535"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_refused_with_their_cause(data, cause):
    with pytest.raises(RequestError, match=f"image 1 .*{cause}"):
        load_image(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", FORMATS)
def test_a_damaged_file_gives_a_picture_or_a_refusal(format):
    rng, whole = random.Random(format), saved(BLOCKS.resize((12, 8)), format)
    for _ in range(40):
        data = bytearray(whole[: rng.choice([len(whole), rng.randrange(1, len(whole))])])
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        try:
            assert load_image(data).mode == "RGB"
        except RequestError as problem:
            assert "image 1" in str(problem)


def test_every_spelling_of_a_source_gives_the_picture(tmp_path, monkeypatch):
    (path := tmp_path / "图 1.png").write_bytes(data := saved(BLOCKS) + b"\xfb\xff\xfe\xff\xfb\xff")
    monkeypatch.setenv("HOME", str(tmp_path))
    text = base64.b64encode(data).decode()
    payloads = [text.rstrip("="), base64.encodebytes(data).decode(), base64.urlsafe_b64encode(data).decode()]
    urls = [f"data:image/png;base64,{payload}" for payload in (*payloads, quote(text), encode_image_base64(path))]
    urls += [f"DATA:application/octet-stream;charset=utf-8;BASE64,{text}", f"data:image/png,{quote(data)}"]
    for source in (path, str(path), "~/图 1.png", path.as_uri(), data_url(data, "JPEG"), *urls):
        assert distance(load_image(source), BLOCKS) == 0


def test_a_source_that_cannot_be_read_is_named(tmp_path):
    for source, cause in (
        (tmp_path / "cat.png", r"cat\.png\) cannot be read: No such file"),
        (tmp_path, "Is a directory"),
        ("data:image/png;base64,A", "not valid base64"),
        (None, "must be a URL, a path"),
    ):
        with pytest.raises(RequestError, match=cause):
            load_image(source)
