"""An audio file's bytes to one channel of samples. FFmpeg, through PyAV, decodes and resamples them."""

import io
import wave
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from itertools import chain
from typing import Any

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, LoadError, TooLargeError, missing_extra
from modelpool.runtime.core.specs import Array

MAX_SECONDS = 1800
_MOST_STRAY_PACKETS = 4
# FFmpeg's other formats include playlists, which would have it open files and URLs.
_ONLY = {"format_whitelist": "wav,flac,mp3,ogg,matroska,mov", "protocol_whitelist": "none"}
_SIGNATURES = (b"fLaC", b"OggS", b"ID3", b"\xff\xfb", b"\xff\xf3", b"\xff\xf2", b"\xff\xe3", b"\x1aE\xdf\xa3")


def check_decoder() -> None:
    if find_spec("av") is None:
        raise LoadError(f"reading audio {missing_extra('audio')}")


def read_sound(content: bytes, rate: int) -> Array:
    """The mean of its channels as float32, with `rate` samples a second."""
    import av

    pieces, count = [np.empty(0, np.float32)], 0
    try:
        with av.open(io.BytesIO(content), "r", container_options=_ONLY, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise InvalidInputError("the file holds no audio")
            resampler = av.AudioResampler("flt", rate=rate)
            for decoded in chain(_frames(container), [None]):
                if decoded and count + decoded.samples * rate / decoded.sample_rate > MAX_SECONDS * rate:
                    raise TooLargeError(f"the recording is over the limit of {MAX_SECONDS} seconds; send it in parts")
                for frame in resampler.resample(decoded):
                    pieces.append(frame.to_ndarray().reshape(frame.samples, -1).mean(1))
                    count += frame.samples
    except (av.FFmpegError, ValueError, EOFError) as error:
        what = "the audio is damaged" if is_sound(content) else "expected WAV, FLAC, MP3, Ogg, WebM or M4A audio"
        raise InvalidInputError(f"{what}; its bytes begin {content[:12]!r}") from error
    if not np.isfinite(samples := np.concatenate(pieces)).all():
        raise InvalidInputError("the audio has samples that are not numbers")
    return samples


def _frames(container: Any) -> Iterator[Any]:
    """An MP3 may have a tag or padding among its frames, which the decoder takes for damage."""
    to_skip = _MOST_STRAY_PACKETS if container.format.name == "mp3" else 0
    for packet in container.demux(audio=0):
        try:
            yield from packet.decode()
        except ValueError:
            if (to_skip := to_skip - 1) < 0:
                raise


def is_sound(content: bytes) -> bool:
    return content.startswith(_SIGNATURES) or content[8:12] == b"WAVE" or content[4:11] == b"ftypM4A"


@cache
def example_sound() -> bytes:
    with wave.open(stream := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes((8000 * np.sin(np.arange(2000) / 3)).astype("<i2").tobytes())
    return stream.getvalue()
