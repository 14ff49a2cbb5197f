"""An image file's bytes to upright RGB pixels."""

import io
import re
import warnings
from functools import cache

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from modelpool.runtime.core.errors import InvalidInputError, TooLargeError

MAX_PIXELS = 2**26
_FORMATS = ("JPEG", "PNG", "WEBP")  # Pillow's other decoders are less well tried, and one starts Ghostscript
_OTHER_FORMATS = re.compile(rb"GIF8|BM....\0\0\0\0|II\*\0|MM\0\*|....ftyp(?:hei|mif1|avif)", re.DOTALL)

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # our own limit is lower


def read_picture(content: bytes) -> Image.Image:
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
        check_size(image.size, "has")
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # converting would clip 16-bit grey to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image if image.mode == "RGB" else image.convert("RGB")
    except Image.DecompressionBombError:
        raise TooLargeError(f"the image has over the limit of {MAX_PIXELS} pixels; scale it down first") from None
    except UnidentifiedImageError:
        raise InvalidInputError(f"expected a JPEG, PNG or WebP image, got bytes that begin {content[:12]!r}") from None
    except TooLargeError:
        raise
    except Exception as error:  # each decoder has exceptions of its own
        raise InvalidInputError(f"the image is damaged or cut short: {error}") from error


def is_picture(content: bytes) -> bool:
    """Also for a common format that is not read, so that the error names those that are."""
    if _OTHER_FORMATS.match(content):
        return True
    try:
        Image.open(io.BytesIO(content), formats=_FORMATS)
    except UnidentifiedImageError:
        return False
    except (OSError, ValueError, Image.DecompressionBombError):  # reading it will say what is wrong with it
        pass
    return True


def check_size(size: tuple[int, int], verb: str) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise TooLargeError(f"the image {verb} {size[0]} x {size[1]} pixels, over the limit of {MAX_PIXELS}")


@cache
def example_picture() -> bytes:
    stream = io.BytesIO()
    Image.radial_gradient("L").resize((32, 32)).save(stream, "PNG")
    return stream.getvalue()
