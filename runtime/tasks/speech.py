"""Speech to text with CTC models, such as wav2vec 2.0 and HuBERT. Whisper has this task too, in its own module."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, LoadError, quote
from modelpool.runtime.core.sounds import check_decoder, example_sound, read_sound
from modelpool.runtime.core.specs import MethodSpec, TensorSpec, Values
from modelpool.runtime.engines.genai.protocol import SAMPLES, WHISPER
from modelpool.runtime.sources.pretrained import CONFIG, IMAGE_CONFIG, PROCESSOR_CONFIG, TOKENIZER_CONFIG
from modelpool.runtime.tasks import whisper
from modelpool.runtime.tasks.config import TaskConfig, find_output, unsupported
from modelpool.runtime.tasks.task import Options, Postprocessor, Prepared, Preprocessor, TaskDefinition
from modelpool.runtime.tasks.tokens import MASK

# Attention's cost grows with the square of a run's length. A window's margins are heard, but not transcribed.
_WINDOW_SECONDS, _MARGIN_SECONDS = 30, 5
_TIDIED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class SoundProcessor(Preprocessor):
    """Its context is each window's length and margins, in samples."""

    stage = "decode audio"
    inputs = (TensorSpec("audio", "bytes", (-1,)), TensorSpec("language", "string", (-1,), optional=True))

    def __init__(self, config: TaskConfig, forward: MethodSpec) -> None:
        if not {SAMPLES} <= forward.required_names <= {SAMPLES, MASK}:
            raise LoadError(f"the graph must take {quote(SAMPLES)}, and takes {quote([*forward.inputs_by_name])}")
        stated = _feature_extractor(config)
        self._mask, self._normalises = forward.inputs_by_name.get(MASK), stated.get("do_normalize", True)
        self._rate = config.decide("sampling_rate", (stated.get("sampling_rate", 16000), IMAGE_CONFIG))
        self._shortest = 1
        """The samples that make one frame."""
        layers = zip(config.model.get("conv_kernel", ()), config.model.get("conv_stride", ()), strict=True)
        for kernel, stride in reversed([*layers]):
            self._shortest = (self._shortest - 1) * stride + kernel

    def example(self) -> Values:
        return {"audio": np.array([example_sound()], object)}

    def __call__(self, row: Values, options: Options) -> Prepared:
        if "language" in row:
            raise InvalidInputError('input "language": a CTC model can\'t be told one; leave it out')
        samples, runs, margins = read_sound(row["audio"][0], self._rate), [], []
        size, margin = _WINDOW_SECONDS * self._rate, _MARGIN_SECONDS * self._rate
        for start in range(0, len(samples), size - 2 * margin) if len(samples) >= self._shortest else ():
            window, is_last = samples[None, start : start + size], start + size >= len(samples)
            if self._normalises:
                window = (window - window.mean()) / np.sqrt(window.var() + 1e-7)
            mask = {MASK: np.ones(window.shape, self._mask.numpy_dtype)} if self._mask else {}
            runs.append({SAMPLES: window, **mask})
            margins.append((window.size, margin if start else 0, 0 if is_last else margin))
            if is_last:
                break
        return Prepared(runs, margins)


class CtcDecoder(Postprocessor):
    stage = "decode text"

    def __init__(self, config: TaskConfig, forward: MethodSpec) -> None:
        self.outputs, self._tokens = (find_output(forward, "logits"),), _vocabulary(config)
        stated = config.file(TOKENIZER_CONFIG)
        self._blank, self._delimiter, self._unknown = (
            str(token.get("content") if isinstance(token := stated.get(role, usual), dict) else token)
            for role, usual in (("pad_token", "<pad>"), ("word_delimiter_token", "|"), ("unk_token", "<unk>"))
        )
        self._space, self._lowers = stated.get("replace_word_delimiter_char", " "), stated.get("do_lower_case")
        self._tidied = _TIDIED if stated.get("clean_up_tokenization_spaces") else ()
        self._samples_a_frame = int(np.prod(config.model.get("conv_stride", 1)))

    def __call__(self, results: Sequence[Values], context: list[tuple[int, int, int]], options: Options) -> Values:
        ids = []
        for result, (length, *margins) in zip(results, context, strict=True):
            frames = round(length / self._samples_a_frame)
            left, right = (round(margin / length * frames) for margin in margins)
            ids += result[self.outputs[0]][0, left : frames - right if right else None].argmax(1).tolist()
        tokens = (token for token, _ in groupby(self._tokens.get(one, self._unknown) for one in ids))
        text = "".join(self._space if one == self._delimiter else one for one in tokens if one != self._blank).strip()
        text = text.lower() if self._lowers else text
        for loose in self._tidied:
            text = text.replace(loose, loose.strip())
        return {"text": np.array([text], object)}


def _feature_extractor(config: TaskConfig) -> dict[str, Any]:
    check_decoder()
    stated = config.file(PROCESSOR_CONFIG).get("feature_extractor") or config.file(IMAGE_CONFIG)
    if not stated:
        raise LoadError(f"there is no {IMAGE_CONFIG} to say how audio is prepared")
    if (kind := stated.get("feature_extractor_type")) not in (None, "Wav2Vec2FeatureExtractor"):
        raise unsupported("the feature extractor", kind, IMAGE_CONFIG)
    if config.model.get("add_adapter") or "conv_stride" not in config.model:
        raise unsupported("this way of making frames, for", config.architecture, CONFIG)
    return stated


def _vocabulary(config: TaskConfig) -> dict[int, str]:
    stated = config.file(TOKENIZER_CONFIG)
    if (kind := stated.get("tokenizer_class")) not in (None, "Wav2Vec2CTCTokenizer"):
        raise unsupported("the tokenizer", kind, TOKENIZER_CONFIG)
    if not (vocabulary := config.file("vocab.json")):
        raise LoadError("there is no vocab.json; the tokeniser's `save_pretrained` writes one")
    vocabulary = vocabulary[language] if (language := stated.get("target_lang")) else vocabulary
    tokens = {number: token for token, number in (config.file("added_tokens.json") | vocabulary).items()}
    return {int(number): one["content"] for number, one in stated.get("added_tokens_decoder", {}).items()} | tokens


def _check(config: TaskConfig) -> object:
    return (
        whisper.feature_extractor(config)
        if config.architecture == WHISPER
        else (_feature_extractor(config), _vocabulary(config))
    )


TASK = TaskDefinition(
    method="transcribe",
    recognise=lambda config: CONFIG if config.architecture.endswith(("ForCTC", WHISPER)) else None,
    preprocessor=lambda config, graph: (whisper.Listener if config.architecture == WHISPER else SoundProcessor)(
        config, graph
    ),
    postprocessor=lambda config, graph: (
        whisper.Transcript() if config.architecture == WHISPER else CtcDecoder(config, graph)
    ),
    check=_check,
)
