"""What an image may be, and the error for one that cannot be read."""

from kdtree_jax.errors import UserError

FORMATS = "PNG", "JPEG", "WEBP", "GIF"
MAX_BYTES = 48 * 2**20
MAX_PIXELS = 2**26  # a phone's 64-megapixel photograph fits
MAX_SIDE = 2**16 - 1  # Pillow's resampling tables grow with a side, whatever the other one is
MAX_IMAGES = 1000  # in a prompt
MAX_PROMPT_PIXELS = 10**9  # Kimi's context is full before this, even of 12-megapixel photographs


class ImageError(UserError):
    """`cause` reads on from "the image". It holds nothing that varies, as prompts quote it."""

    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(f"{cause}; {advice}")
        self.cause = cause


def check_bytes(count: int) -> None:
    if count > MAX_BYTES:
        raise ImageError(f"is over {MAX_BYTES // 2**20} MiB", "save it smaller")


def check_size(width: int, height: int) -> None:
    if not width or not height:
        raise ImageError("has no pixels", "give another")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise too_many_pixels()


def too_many_pixels() -> ImageError:
    cause = f"has over {MAX_PIXELS:,} pixels, or a side of over {MAX_SIDE:,}"
    return ImageError(cause, "scale it down")
