"""Speech to text with Whisper. The engine makes the spectrogram, and takes a long recording 30 seconds at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, LoadError, unknown
from modelpool.runtime.core.sounds import check_decoder, example_sound, read_sound
from modelpool.runtime.core.specs import MethodSpec, TensorSpec, Values
from modelpool.runtime.engines.genai.protocol import SAMPLES, SAMPLING
from modelpool.runtime.sources.pretrained import GENERATION_CONFIG, IMAGE_CONFIG
from modelpool.runtime.tasks.config import TaskConfig
from modelpool.runtime.tasks.task import Options, Postprocessor, Prepared, Preprocessor

_SHORTEST = 400  # samples, which make one frame of the spectrogram


def feature_extractor(config: TaskConfig) -> dict[str, Any]:
    check_decoder()
    if not (stated := config.file(IMAGE_CONFIG)):
        raise LoadError(f"there is no {IMAGE_CONFIG} to say how audio is prepared; the feature extractor saves one")
    return stated


class Listener(Preprocessor):
    stage = "decode audio"
    inputs = (TensorSpec("audio", "bytes", (-1,)), TensorSpec("language", "string", (-1,), optional=True))

    def __init__(self, config: TaskConfig, forward: MethodSpec) -> None:
        rate = feature_extractor(config).get("sampling_rate", 16000)
        if SAMPLING not in forward.inputs_by_name:
            raise LoadError("Whisper runs only from safetensors, or from the folder that `modelpool export` writes")
        stated = config.file(GENERATION_CONFIG)
        self._rate = config.decide("sampling_rate", (rate, IMAGE_CONFIG))
        self._is_multilingual = bool(stated.get("is_multilingual", True) and stated.get("lang_to_id"))
        self._languages = [token.strip("<|>") for token in stated["lang_to_id"]] if self._is_multilingual else ["en"]

    def example(self) -> Values:
        return {"audio": np.array([example_sound()], object)}

    def __call__(self, row: Values, options: Options) -> Prepared:
        fields: dict[str, Any] = {"task": "transcribe"} if self._is_multilingual else {}
        if "language" in row:
            if (language := row["language"][0].strip().lower()) not in self._languages:
                raise InvalidInputError(
                    f'a language is a code such as "en": {unknown("language", language, self._languages)}'
                )
            fields |= {"language": f"<|{language}|>"} if self._is_multilingual else {}
        samples = read_sound(row["audio"][0], self._rate)
        return Prepared([{SAMPLES: samples[None], SAMPLING: fields}] if samples.size >= _SHORTEST else [])


class Transcript(Postprocessor):
    stage = "decode text"
    outputs = ("text",)

    def __call__(self, results: Sequence[Values], context: Any, options: Options) -> Values:
        return {"text": np.array(["".join(result["text"][0] for result in results).strip()], object)}
