"""Texts and images as people really have them."""

import io
import wave

import numpy as np
from PIL import Image

_SENTENCE = "The committee met on Tuesday, and nobody minded the rain in Zürich at all. "
TEXTS = [
    "",
    " ",
    "A cat sat.",
    "  Stocks FELL by 3.5%\r\n\ttoday  ",
    "naïve café, ΣΊΣΥΦΟΣ, 東京タワー, مرحبا, 🙂",
    "[SEP] and </s> are only text here",
    "\ufeffA byte-order mark and a NUL\0 inside",
    *(_SENTENCE * count for count in (1, 2, 7, 60)),
]


def photo(width=320, height=240, seed=0):
    noise = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, kind="JPEG", **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


def images():
    rotated = Image.Exif()
    rotated[0x0112] = 6
    transparent = photo().convert("RGBA")
    transparent.putalpha(photo(seed=1).convert("L"))
    return {
        "jpeg": saved(photo(641, 479)),
        "tall": saved(photo(233, 701), progressive=True),
        "tiny": saved(photo(3, 2), "PNG"),
        "rotated": saved(photo(), exif=rotated),
        "grey": saved(photo().convert("L")),
        "palette": saved(photo().convert("P"), "PNG"),
        "cmyk": saved(photo().convert("CMYK")),
        "transparent": saved(transparent, "PNG"),
        "webp": saved(photo(), "WEBP"),
    }


def recording(seconds, rate=16000, channels=1):
    """Notes that change ten times a second, as int16 samples of [count, channels]."""
    count = int(seconds * rate)
    pitches = np.random.default_rng(0).uniform(100, 1500, (int(10 * seconds) + 1, channels))
    return (9000 * np.sin(np.cumsum(2 * np.pi * pitches[np.arange(count) * 10 // rate] / rate, 0))).astype("<i2")


def as_wav(samples, rate=16000):
    with wave.open(stream := io.BytesIO(), "wb") as file:
        file.setparams((samples.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    return stream.getvalue()
