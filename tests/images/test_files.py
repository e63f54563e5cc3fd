"""From a file to patches: sizes, what a screen would show, and limits."""

import base64
import math
import os
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from kdtree_jax.errors import PromptTooLongError
from kdtree_jax.images import decoding, limits
from kdtree_jax.images.reader import ImageReader
from kdtree_jax.images.sizing import Sizing
from ref.vision import patches_of
from tests.support.seeing import data_url, picture, saved

KIMI = Sizing()
WHITE = [255, 255, 255]


def on_screen(data):
    return np.asarray(decoding.as_on_screen(decoding.open_file(data)))


def png(width, height, depth=8, colour=2, rows=b"", clear=None):
    """Pillow writes neither 16-bit colour nor a header that promises more than follows."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    chunks = [header, *([b"tRNS" + clear] if clear else []), b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


@pytest.mark.parametrize(
    ("size", "resized", "tokens"),
    [
        ((1, 1), (1, 1), 1),
        ((640, 480), (640, 480), 414),
        ((1280, 720), (1280, 720), 1196),
        ((1920, 1080), (1920, 1080), 2691),
        ((3840, 2160), (2392, 1345), 4214),
        ((4032, 3024), (2069, 1551), 4144),
        ((10000, 100), (7168, 71), 768),
        ((6957, 489), (6857, 481), 4410),
    ],
)
def test_kimis_sizes(size, resized, tokens):
    assert KIMI.resized(*size) == resized
    assert math.prod(KIMI.grid(*size)) == tokens <= KIMI.most_tokens


@pytest.mark.parametrize("sizing", [KIMI, Sizing(14, 1100, 40), Sizing(2, 9, 30)])
def test_no_shape_has_more_tokens_than_the_largest_program(sizing):
    longest = 2 * sizing.side_limit * sizing.patch_size
    sizes = np.exp(np.random.default_rng(0).uniform(0, np.log(longest), (20_000, 2))).astype(int)
    most = max(math.prod(sizing.grid(*size)) for size in sizes.tolist())
    assert most <= sizing.most_tokens <= 1.5 * most


def test_patches_are_pillows_bicubic_padded_with_black_and_grouped_by_token():
    sizing, image = Sizing(14, 40, 512), picture(200, 90)
    assert sizing.resized(200, 90) == (138, 62)
    expected = patches_of(np.asarray(image.resize((138, 62), Image.Resampling.BICUBIC)), 14)
    by_token = expected.reshape(3, 2, 5, 2, -1).swapaxes(1, 2).reshape(15, -1)
    np.testing.assert_array_equal(sizing.cut(image) / 127.5 - 1, by_token)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photograph_stands_upright(kind, orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    (path := tmp_path / "photo").write_bytes(saved(picture(6, 4), kind, exif=exif))
    with Image.open(path) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    assert expected.shape[:2] == ((4, 6) if orientation < 5 else (6, 4))
    np.testing.assert_array_equal(on_screen(path.read_bytes()), expected)


def row(mode, *pixels):
    image = Image.new(mode, (len(pixels), 1))
    image.putdata(pixels)
    return image


def palette():
    image = row("P", 0, 1)
    image.putpalette([200, 10, 20, 0, 0, 0])
    return image


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# These keep sRGB's name, as "Linear sRGB" does. A curve of no points is a straight line.
SWAPPED = SRGB.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
LINEAR = SRGB.replace(b"para\0\0\0\0\0\3", b"curv\0\0\0\0\0\0")
LINEAR_GREY = LINEAR.replace(b"RGB ", b"GRAY", 1).replace(b"rTRC", b"kTRC")

SAVED = {
    "alpha": (saved(row("RGBA", (9, 9, 9, 0), (0, 0, 255, 128))), [WHITE, [127, 127, 255]]),
    "alpha in WebP": (
        saved(row("RGBA", (9, 9, 9, 0), (1, 2, 3, 255)), "WEBP", lossless=True),
        [WHITE, [1, 2, 3]],
    ),
    "grey with alpha": (saved(row("LA", (0, 0), (40, 255))), [WHITE, [40] * 3]),
    "a clear colour": (saved(row("RGB", 0, (5, 6, 7)), transparency=(0, 0, 0)), [WHITE, [5, 6, 7]]),
    "palette": (saved(palette()), [[200, 10, 20], [0] * 3]),
    "palette with alpha": (saved(palette(), transparency=b"\xff\x00"), [[200, 10, 20], WHITE]),
    "GIF": (saved(palette(), "GIF", transparency=1), [[200, 10, 20], WHITE]),
    "animation": (
        saved(row("L", 7), "GIF", save_all=True, append_images=[row("L", 200)]),
        [[7] * 3],
    ),
    "one bit": (saved(row("1", 0, 1)), [[0] * 3, WHITE]),
    "grey": (saved(row("L", 77), "JPEG"), [[77] * 3]),
    "16-bit grey": (saved(row("I;16", 0x00FF, 0x8000, 0xFFFF)), [[0] * 3, [128] * 3, WHITE]),
    "16-bit clear grey": (saved(row("I;16", 5, 0x4000), transparency=5), [WHITE, [64] * 3]),
    "16-bit colour": (png(1, 1, 16, rows=b"\0\x10\xff\x80\0\xff\xff"), [[16, 128, 255]]),
    "CMYK": (saved(row("CMYK", (0, 255, 255, 0)), "JPEG", quality=100), [[255, 0, 0]]),
    "2-bit clear grey": (png(2, 1, 2, 0, b"\0\x60", clear=b"\0\1"), [WHITE, [170] * 3]),
    "4-bit clear grey": (png(2, 1, 4, 0, b"\0\x12", clear=b"\0\1"), [WHITE, [34] * 3]),
    "8-bit clear grey": (saved(row("L", 1, 2), transparency=1), [WHITE, [2] * 3]),
    "16-bit clear colour": (
        png(2, 1, 16, 2, b"\0" + b"\x12\x34" * 3 + b"\x34\x34" * 3, clear=b"\x12\x34" * 3),
        [WHITE, [0x34] * 3],
    ),
    "a colour profile": (saved(row("RGB", (255, 0, 0)), icc_profile=SWAPPED), [[0, 0, 255]]),
    "sRGB's profile": (saved(row("RGB", (1, 99, 200)), icc_profile=SRGB), [[1, 99, 200]]),
    "linear sRGB": (saved(row("RGB", (64,) * 3), icc_profile=LINEAR), [[137] * 3]),
    "a grey profile": (saved(row("L", 64), icc_profile=LINEAR_GREY), [[137] * 3]),
    "a grey profile and alpha": (
        saved(row("LA", (0, 0), (64, 255)), icc_profile=LINEAR_GREY),
        [WHITE, [137] * 3],
    ),
    "a profile for other channels": (
        saved(row("RGB", (1, 2, 3)), icc_profile=LINEAR_GREY),
        [[1, 2, 3]],
    ),
    "a damaged profile": (saved(row("RGB", (1, 2, 3)), icc_profile=b"junk"), [[1, 2, 3]]),
    "damaged EXIF": (saved(row("RGB", (1, 2, 3)), exif=b"Exif\0\0junk"), [[1, 2, 3]]),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_looks_as_it_does_on_screen(name):
    data, pixels = SAVED[name]
    assert on_screen(data).tolist() == [pixels]


def test_the_same_pixels_have_one_digest_however_they_are_given(tmp_path):
    image = picture(40, 30)
    (path := tmp_path / "a b.png").write_bytes(data := saved(image))
    wrapped = "DATA:image/jpeg;base64," + base64.encodebytes(data).decode()
    url_safe = "data:;base64," + base64.urlsafe_b64encode(data).decode().rstrip("=")
    lossless = saved(image, "WEBP", lossless=True)
    same = image, data, path, str(path), path.as_uri(), data_url(lossless), wrapped, url_safe
    escaped = "data:image/png; base64," + quote(base64.encodebytes(data), safe="")
    same += escaped, base64.b64encode(data).decode(), base64.b64encode(lossless).decode()
    flat, tall = Image.new("RGB", (56, 28)), Image.new("RGB", (28, 56))  # with equal patches
    *digests, a, b, c = (
        i.digest for i in ImageReader(KIMI).read([*same, picture(40, 30, 1), flat, tall])
    )
    assert len(set(digests)) == 1 and len({*digests, a, b, c}) == 4


def test_what_cannot_be_read_has_its_cause(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    whole = saved(picture(40, 30))
    causes = [
        (whole[:-400], "is damaged"),
        (data_url(whole)[:-399], "is damaged"),
        (saved(picture(4, 4), "TIFF"), "is not a whole PNG, JPEG, WebP or GIF"),
        (b"", "is not a whole PNG"),
        ("data:image/svg+xml,<svg/>", "is not in base64"),
        ("data:video/mp4;base64,AAAA", "is a video"),
        ("https://example.invalid/a.png", "no URL is fetched"),
        (tmp_path / "absent.png", "No such file"),
        (tmp_path / "pipe", "is not a file"),
        ("a\0b", "cannot be opened"),
        (None, "has no data"),
        (np.zeros((4, 4, 3)), "is given as ndarray"),
        (Image.new("RGB", (0, 3)), "has no pixels"),
    ]
    errors = ImageReader(KIMI).read([source for source, _ in causes])
    assert [
        cause for error, (_, cause) in zip(errors, causes, strict=True) if cause not in str(error)
    ] == []


def test_limits_are_checked_before_anything_is_decoded(decodes, monkeypatch):
    read = ImageReader(KIMI).read
    for header in png(8193, 8192), png(2**16, 1), png(60_000, 60_000):
        assert "has over 67,108,864 pixels" in str(*read([header]))
    with pytest.raises(PromptTooLongError, match="1,001 images"):
        read([png(1, 1)] * 1001)
    with pytest.raises(PromptTooLongError, match="5,382 tokens"):
        read([png(1920, 1080)] * 2, context=5381)
    with pytest.raises(PromptTooLongError, match="1,024,000,000 pixels"):
        read([png(8000, 8000)] * 16)
    monkeypatch.setattr(limits, "MAX_BYTES", 100)
    data = saved(picture(9, 9))
    assert all("is over" in str(error) for error in read([data, data_url(data)]))
    assert decodes == []


def test_a_damaged_file_is_decoded_once(decodes):
    reader, damaged = ImageReader(KIMI), saved(picture(40, 30))[:-400]
    assert [str(*reader.read([damaged]))[:10] for _ in range(2)] == ["is damaged"] * 2
    assert len(decodes) == 1


def test_prompts_that_show_one_pillow_image_share_its_patches():
    reader, image = ImageReader(KIMI), picture(40, 30)
    [first], [second] = reader.read([image]), reader.read([image])
    assert first.load() is second.load()


def test_a_file_that_is_overwritten_midway_leaves_no_wrong_pixels_behind(tmp_path, monkeypatch):
    old, new = picture(9, 9, 1), picture(9, 9, 2)
    old.save(path := tmp_path / "screen.png")
    reader, decode = ImageReader(KIMI), decoding.as_on_screen
    with monkeypatch.context() as patch:
        patch.setattr(decoding, "as_on_screen", lambda image: new.save(path) or decode(image))
        _, outcome = reader.read([picture(3, 3), path])
    assert "has changed" in str(outcome)
    old.save(path)
    np.testing.assert_array_equal(reader.read([path])[0].load(), KIMI.cut(old))


def test_a_file_is_decoded_once_in_each_scope(decodes):
    reader, url = ImageReader(KIMI), data_url(saved(picture(40, 30)))
    for scope, count in ("a", 1), ("a", 1), ("b", 2):
        for image in reader.read([url, url], scope=scope):
            np.testing.assert_array_equal(image.load(), KIMI.cut(picture(40, 30)))
        assert len(decodes) == count
