"""An image file to the picture that a person would see: upright, opaque, in 8-bit sRGB."""

import contextlib
import io
import re
import threading
from collections.abc import Iterator

import numpy as np
from PIL import (
    AvifImagePlugin,
    BmpImagePlugin,
    ExifTags,
    GifImagePlugin,
    Image,
    ImageCms,
    ImageFile,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)

from turbo.vl.limits import Refusal
from turbo.vl.parallel import in_parallel, strips

Original = bytes | Image.Image

# By how a file begins. Pillow has dozens of other decoders, and one of them runs Ghostscript.
_DECODERS: dict[bytes, type[ImageFile.ImageFile]] = {
    rb"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,  # an MPO is a JPEG with further pictures after it
    rb"\x89PNG": PngImagePlugin.PngImageFile,
    rb"RIFF....WEBP": WebPImagePlugin.WebPImageFile,
    rb"GIF8[79]a": GifImagePlugin.GifImageFile,
    rb"BM": BmpImagePlugin.BmpImageFile,
    rb"II[*+]\0|MM\0[*+]": TiffImagePlugin.TiffImageFile,
    rb"....ftyp(?:....){0,12}avi[fs]": AvifImagePlugin.AvifImageFile,
}
_OTHER_FILES = {
    rb"\Z": "empty",
    rb"....ftyp(?:hei[cxms]|hev[cx]|mif1)": "a HEIC file",
    rb"%PDF": "a PDF file",
    rb"(?i).{0,300}<(?:!doctype html|html)": "an HTML page",
    rb".{0,300}<svg": "an SVG drawing",
    rb"version https://git-lfs": "a Git LFS pointer",
}
_START_OF_SCAN, _END_OF_JPEG = b"\xff\xda", b"\xff\xd9"
_MOST_SCANS = 500  # each is a pass over all the pixels, however few bytes it has; encoders write about ten

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)

_loading = threading.Lock()  # a caller's image loads lazily, and several threads may have been given it


def measure(original: Original) -> tuple[int, int]:
    """The upright width and height. Of a file, only the header is read."""
    with _refusing():
        image = _open(original)
        if isinstance(original, bytes) and image.info.get("progressive"):
            _check_scans(original)
        return (image.height, image.width) if _orientation(image) in _SIDEWAYS else image.size


def decode(original: Original) -> Image.Image:
    """Of several frames, a file gives the first. The caller's image is left as it is, and may be the result."""
    with _refusing():
        if isinstance(original, bytes) and original.startswith(b"\xff\xd8") and not original.endswith(_END_OF_JPEG):
            original += _END_OF_JPEG  # libjpeg then shows as much as there is
        image = _open(original)
        turn = _TURNS.get(_orientation(image))
        if image is not original:
            _load(image)
        picture = _flattened(image)
        if turn is not None:
            picture = picture.transpose(turn)
        if picture is not original:
            picture.info = {}  # so nothing is applied twice
        return picture


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except Exception as cause:  # a damaged file can make a decoder raise anything
        raise Refusal(f"cannot be decoded: {str(cause) or type(cause).__name__}") from None


def _open(original: Original) -> Image.Image:
    if isinstance(original, Image.Image):
        with _loading:
            original.load()
        return original
    for start, decoder in _DECODERS.items():
        if re.match(start, original, re.DOTALL):
            return decoder(io.BytesIO(original))
    kind = next((f"{kind}, " for start, kind in _OTHER_FILES.items() if re.match(start, original, re.DOTALL)), "")
    raise Refusal(f"is {kind}not a JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF file")


def _check_scans(jpeg: bytes) -> None:
    """Bounds the time to decode. Metadata, or a phone's video after the picture, has the mark by chance."""
    if jpeg.count(_START_OF_SCAN) > _MOST_SCANS + 2 * len(jpeg) // 2**16:
        raise Refusal(f"is over the limit of {_MOST_SCANS} scans in a JPEG")


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # its decoder turns it
        return 1
    try:
        # PNG's own method would decode the pixels to look behind them, where browsers do not.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata hides no picture
        return 1


def _load(image: Image.Image) -> None:
    """A file that was cut short shows its top. Pillow's switch for that is global, and hides real damage too."""
    try:
        image.load()
    except OSError as cause:
        if not (isinstance(image, ImageFile.ImageFile) and str(cause).startswith("image file is truncated")):
            raise
        image.tile = []
        if not image.getbbox():  # it has not one pixel
            raise


def _flattened(image: Image.Image) -> Image.Image:
    profile, alpha = image.info.get("icc_profile"), None
    if image.mode.startswith(("I", "F")):
        image = _eight_bits(image)
    elif image.mode in ("La", "RGBa"):
        image = image.convert(image.mode.upper())
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        alpha = _alpha(image)
    image = _in_srgb(image, profile)
    if alpha is None:
        return image if image.mode == "RGB" else image.convert("RGB")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=alpha)
    return page


def _alpha(image: Image.Image) -> Image.Image | None:
    """None if all of it is opaque, as a screenshot is. Windows leaves a bitmap's fourth byte 0 to mean the same."""
    alpha = image.getchannel("A")
    extremes = alpha.getextrema()
    return None if extremes == (255, 255) or (extremes == (0, 0) and image.format == "BMP") else alpha


def _eight_bits(image: Image.Image) -> Image.Image:
    """Such files do not say which value is white. It is the least of 1.0, 255 and 65,535 that fits, or the highest."""
    values = np.array(image, np.float32)
    if "transparency" in image.info:
        values[values == image.info["transparency"]] = np.inf
    finite = np.isfinite(values)
    low, high = float(values.min(initial=0, where=finite)), float(values.max(initial=0, where=finite))
    if low < -0.05 * high or high > 65535:  # a filter's ringing takes a value a little out of its range
        values -= low
        values *= 255 / (high - low)
    elif image.mode == "F" and high < 8:  # what is over 1 is a highlight
        values *= 255
    elif high > (268 if image.mode == "F" else 255):
        np.floor(np.divide(values, 256, out=values), out=values)
    np.nan_to_num(np.clip(values, 0, 255, out=values), copy=False)
    return Image.fromarray(np.rint(values, out=values).astype(np.uint8))


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """A profile that is damaged, or is for other channels than the image has, is ignored."""
    if profile:
        with contextlib.suppress(ImageCms.PyCMSError, OSError, KeyError, TypeError, ValueError):
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "srgb" not in (source.profile.profile_description or "").lower():
                mode = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}[source.profile.xcolor_space]
                if (mode == "CMYK") == (image.mode == "CMYK") and (mode != "L" or image.mode == "L"):
                    srgb, shared = ImageCms.createProfile("sRGB"), ImageCms.Flags.NOCACHE  # among threads
                    transform = ImageCms.buildTransform(source, srgb, mode, "RGB", flags=shared)
                    return _transformed(image, transform)
    return image


def _transformed(image: Image.Image, transform: ImageCms.ImageCmsTransform) -> Image.Image:
    """In strips, as it takes several times as long as decoding a JPEG."""
    result = Image.new("RGB", image.size, None)

    def strip(span: tuple[int, int]) -> None:
        rows = image.crop((0, span[0], image.width, span[1]))
        result.paste(transform.apply(rows.convert(transform.input_mode)), (0, span[0]))

    in_parallel(strip, strips(image.height, image.width * image.height))
    return result
