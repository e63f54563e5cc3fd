"""Decodes an image's file to the RGB pixels that a screen would show."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from kdtree_jax.images import limits
from kdtree_jax.images.limits import ImageError

# What each EXIF orientation asks of a viewer. Pillow's own helper also rewrites the metadata,
# which fails on the faulty tags of some cameras.
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PNG_DEPTH_AT = 24  # the byte of a PNG file that gives its bits a sample


def open_file(data: bytes) -> Image.Image:
    """Reads only the header."""
    with _explained():
        image = Image.open(io.BytesIO(data), formats=limits.FORMATS)
    limits.check_size(*image.size)
    if image.format == "PNG" and "transparency" in image.info:
        _rescale_clear_colour(image, data[_PNG_DEPTH_AT])
    return image


def as_on_screen(image: Image.Image) -> Image.Image:
    """Upright, in sRGB and on white. Of an animation, the current frame. `image` is not changed."""
    with _explained():
        image.load()
        turn = _turn_of(image)
        profile = image.info.get("icc_profile")
        image = _in_eight_bits(image)
        is_grey = Image.getmodebase(image.mode) == "L"
        channels = "CMYK" if image.mode == "CMYK" else "L" if is_grey else "RGB"
        alpha = None
        if image.has_transparency_data:
            image = image.convert("RGBA")
            alpha = image.getchannel("A")
        image = _in_srgb(_in_mode(image, channels), profile)
        if alpha is not None:
            image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
        return image if turn is None else image.transpose(turn)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        cause = "is not a whole PNG, JPEG, WebP or GIF file"
        raise ImageError(cause, "save it as one of those") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise limits.too_many_pixels() from None
    except MemoryError:
        raise  # that is no fault of the file
    except Exception as error:  # Pillow's decoders raise many types, which share no base class
        raise ImageError("is damaged", f"Pillow says: {error}") from None


def _rescale_clear_colour(image: Image.Image, depth: int) -> None:
    """A PNG may name one colour as transparent. Pillow scales the pixels to 8 bits, but not it."""
    clear = image.info["transparency"]
    if image.mode == "RGB" and depth == 16:
        image.info["transparency"] = tuple(level >> 8 for level in clear)
    elif image.mode == "L" and clear < 2**depth:
        image.info["transparency"] = clear * 255 // (2**depth - 1)


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    with suppress(Exception):  # viewers pass over damaged metadata too
        return _TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow narrows 16-bit colour by itself, but would clip 16-bit grey to white."""
    if not image.mode.startswith("I"):
        return image
    levels = np.asarray(image)
    if image.mode == "I" and levels.max() < 256:  # a caller's array of wide integers
        return image
    grey = Image.fromarray((levels.clip(0, 2**16 - 1) >> 8).astype(np.uint8))
    if (clear := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(levels != clear))
    return grey


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """A profile that is damaged, or is for other channels, counts as absent."""
    if profile:
        with suppress(ImageCms.PyCMSError, OSError):
            own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, own, srgb, outputMode="RGB") or image
    return _in_mode(image, "RGB")


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    """`convert` would copy an image that has the mode already."""
    return image if image.mode == mode else image.convert(mode)
