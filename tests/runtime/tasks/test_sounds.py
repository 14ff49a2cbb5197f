"""Recordings as people have them."""

import io

import av
import numpy as np
import pytest

from modelpool.runtime import InvalidInputError, TooLargeError
from modelpool.runtime.core.sounds import MAX_SECONDS, read_sound
from support.samples import as_wav, recording


def tone(rate):
    return 0.3 * np.sin(2 * np.pi * 440 * np.arange(2 * rate) / rate)


def encoded(container, codec, rate, layout):
    """Only the first channel has the tone."""
    samples = np.zeros((len(av.AudioLayout(layout).channels), 2 * rate), np.float32)
    samples[0] = tone(rate)
    with av.open(stream := io.BytesIO(), "w", format=container) as file:
        track, frame = file.add_stream(codec, rate, layout=layout), av.AudioFrame.from_ndarray(samples, "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        file.mux([*track.encode(frame), *track.encode(None)])
    return stream.getvalue(), len(samples)


@pytest.mark.parametrize(
    ("container", "codec", "rate", "layout"),
    [
        ("wav", "pcm_s24le", 44100, "5.1"),
        ("wav", "pcm_mulaw", 8000, "mono"),
        ("flac", "flac", 96000, "stereo"),
        ("mp3", "libmp3lame", 22050, "stereo"),
        ("ogg", "libopus", 48000, "mono"),
        ("webm", "libopus", 48000, "mono"),
    ],
)
def test_every_format_gives_the_mean_of_its_channels(container, codec, rate, layout):
    content, channels = encoded(container, codec, rate, layout)
    samples = read_sound(content, 16000)
    assert len(samples) == pytest.approx(32000, abs=400)
    np.testing.assert_allclose(channels * samples[2000:30000], tone(16000)[2000:30000], atol=0.04)


def test_samples_at_the_models_rate_are_unchanged():
    np.testing.assert_array_equal(read_sound(as_wav(sound := recording(1)), 16000), sound.ravel() / 2**15)


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    (tmp_path / "private.wav").write_bytes(as_wav(recording(1)))
    monkeypatch.chdir(tmp_path)
    for content in (b"ffconcat version 1.0\nfile private.wav\n", b"", b"not audio"):
        with pytest.raises(InvalidInputError, match="expected WAV"):
            read_sound(content, 16000)


def test_length_has_a_limit():
    with pytest.raises(TooLargeError, match=str(MAX_SECONDS)):
        read_sound(as_wav(np.zeros((100 * (MAX_SECONDS + 1), 1), "<i2"), 100), 1000)


def test_an_mp3_may_have_tags_and_padding_among_its_frames():
    content, _ = encoded("mp3", "libmp3lame", 22050, "mono")
    assert len(read_sound(content + content + bytes(2000), 16000)) == pytest.approx(64000, rel=0.08)
