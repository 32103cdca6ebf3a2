"""Image files as cameras and editors save them."""

import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from tailrace_rpc.images.reading import open_file, to_rgb
from tests.tiny_processors import file_of, picture

# Flat quarters, which lossy formats keep.
QUARTERS = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255, 255, 255]]], np.uint8)
UPRIGHT = Image.fromarray(QUARTERS).resize((64, 32), Image.Resampling.NEAREST)
GREY = UPRIGHT.convert("L")


def rotated(kind):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return file_of(UPRIGHT.transpose(Image.Transpose.ROTATE_90), kind, exif=exif)


def with_clear_corner():
    """The white quarter is a transparent black."""
    pixels = np.array(UPRIGHT.convert("RGBA"))
    pixels[16:, 32:] = 0
    return Image.fromarray(pixels)


def claiming(width, height):
    """A PNG file whose header has this size, and which has only a few pixels."""
    file = file_of(picture())
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


GOOD = {
    "progressive JPEG": (file_of(UPRIGHT, "JPEG", progressive=True), UPRIGHT),
    "rotated JPEG": (rotated("JPEG"), UPRIGHT),
    "rotated WebP": (rotated("WEBP"), UPRIGHT),
    "CMYK": (file_of(UPRIGHT.convert("CMYK"), "JPEG"), UPRIGHT),
    "JPEG with a preview": (file_of(UPRIGHT, "MPO", save_all=True, append_images=[picture()]), UPRIGHT),
    "alpha": (file_of(with_clear_corner()), UPRIGHT),
    "palette": (file_of(UPRIGHT.quantize()), UPRIGHT),
    "palette with alpha": (file_of(with_clear_corner().quantize()), UPRIGHT),
    "GIF": (file_of(with_clear_corner(), "GIF"), UPRIGHT),
    "grey": (file_of(GREY), GREY),
    "grey with alpha": (file_of(with_clear_corner().convert("LA")), GREY),
    "16-bit grey": (file_of(Image.fromarray(np.asarray(GREY, np.uint16) * 257)), GREY),
}
BAD = {
    "empty": (b"", "not a JPEG"),
    "MP4": (b"\0\0\0\x18ftypmp42" + bytes(64), "video and audio are not supported"),
    **{kind: (file_of(UPRIGHT, kind), "not a JPEG, PNG, WebP or GIF file") for kind in ("EPS", "TIFF", "PPM")},
    **{f"half a {kind}": (file_of(picture(), kind)[:-300], "truncated") for kind in ("JPEG", "PNG", "WEBP", "GIF")},
    "animated": (file_of(UPRIGHT, "GIF", save_all=True, append_images=[GREY]), "video is not supported"),
    "large": (claiming(8193, 8192), "8193 by 8192 pixels; max_image_pixels is 67108864"),
    "vast": (claiming(60000, 60000), "max_image_pixels is 67108864"),
    "thin": (claiming(60000, 1), "at most 200 times the other"),
}


@pytest.mark.parametrize("name", GOOD)
def test_a_file_reads_as_a_viewer_shows_it(name):
    file, expected = GOOD[name]
    image = to_rgb(open_file(file))
    assert (image.mode, image.size) == ("RGB", expected.size)
    middles = np.s_[8::16, 16::32]
    np.testing.assert_allclose(np.asarray(image, int)[middles], np.asarray(expected.convert("RGB"))[middles], atol=6)


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_by_name(name):
    file, words = BAD[name]
    with pytest.raises(ValueError, match=words):
        to_rgb(open_file(file))
