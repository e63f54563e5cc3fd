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


def open_file(data: bytes) -> Image.Image:
    """Reads only the header."""
    with _explained():
        image = Image.open(io.BytesIO(data), formats=limits.FORMATS)
    limits.check_size(*image.size)
    return image


def as_on_screen(image: Image.Image) -> Image.Image:
    """Upright, in sRGB and on white. Of an animation, the current frame. `image` is not changed."""
    with _explained():
        image.load()
        turn = _turn_of(image)
        profile = image.info.get("icc_profile")
        image = _in_eight_bits(image)
        alpha = None
        if image.has_transparency_data:
            image = image.convert("RGBA")
            alpha = image.getchannel("A")
        image = _in_srgb(image, profile)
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
    colours = image if image.mode in ("RGB", "CMYK") else image.convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError, OSError):
            own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "sRGB" not in ImageCms.getProfileDescription(own):
                srgb = ImageCms.createProfile("sRGB")
                colours = ImageCms.profileToProfile(colours, own, srgb, outputMode="RGB") or colours
    return colours if colours.mode == "RGB" else colours.convert("RGB")
