"""Image files as cameras and editors save them."""

import base64
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from tailrace_rpc.images.payloads import decode_data_url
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


def with_resolution_as_text():
    tags = struct.pack("<HHHIHHHHI4sI", 2, 0x112, 3, 1, 6, 0, 0x11A, 2, 3, b"72", 0)
    return file_of(UPRIGHT.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)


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
    "rotated, with an odd tag": (with_resolution_as_text(), UPRIGHT),
    **{f"{kind} with bad EXIF": (file_of(UPRIGHT, kind, exif=b"not a TIFF"), UPRIGHT) for kind in ("PNG", "WEBP")},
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


@pytest.mark.parametrize("orientation", range(10))
def test_each_orientation_turns_as_pillow_turns_it(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    file = file_of(UPRIGHT, exif=exif)
    np.testing.assert_array_equal(to_rgb(open_file(file)), ImageOps.exif_transpose(open_file(file)))


@pytest.mark.parametrize("mode", ["I", "F"])
def test_a_mode_with_no_fixed_range_is_refused(mode):
    with pytest.raises(ValueError, match=f"its mode {mode} does not say which value is white"):
        to_rgb(GREY.convert(mode))


def test_a_data_url_may_be_wrapped_or_quoted_and_has_no_other_characters():
    head, file = b"data:image/png;base64,", bytes(range(256))
    for text in (base64.encodebytes(file), quote(base64.b64encode(file), safe="").encode()):
        assert decode_data_url(head + text) == file
    with pytest.raises(ValueError, match="not valid base64"):
        decode_data_url(head + base64.urlsafe_b64encode(b"\xff" * 3 + file))
