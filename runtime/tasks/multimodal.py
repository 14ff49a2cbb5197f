"""CLIP and SigLIP, which embed texts and images in one space.

Their export is one graph with both encoders. It runs the image's encoder if the text has no tokens.
"""

from dataclasses import replace

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, LoadError
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.runtime.sources.pretrained import CONFIG, DUAL_ENCODERS
from modelpool.runtime.tasks.config import TaskConfig
from modelpool.runtime.tasks.embeddings import Embedder
from modelpool.runtime.tasks.image_configs import read_image_config
from modelpool.runtime.tasks.task import Options, Prepared, Preprocessor, TaskDefinition, image_processor
from modelpool.runtime.tasks.text import TextProcessor
from modelpool.runtime.tasks.tokens import IDS, token_notes

PIXELS = "pixel_values"
NOTHING = {IDS: np.empty((1, 0), np.int64), PIXELS: np.empty((1, 3, 0, 0), np.float32)}


class TextOrImage(Preprocessor):
    notes = TextProcessor.notes

    def __init__(self, config: TaskConfig, forward: MethodSpec) -> None:
        if not config.is_whole:
            raise LoadError("its graph must come from `modelpool export`, which lets each encoder run alone")
        texts, images = (replace(forward, inputs=(forward.input(name),)) for name in NOTHING)
        self._texts, self._images = TextProcessor(config, texts, ("text",)), image_processor(config, images)
        self.inputs = tuple(replace(spec, optional=True) for spec in (*self._texts.inputs, *self._images.inputs))
        # SigLIP was trained on texts that are padded to one length, and reads its answer from the last position.
        self._pad_id, self._length = config.export.get("pad_id"), config.export["max_tokens"]

    def example(self) -> Values:
        return self._texts.example()

    def weight(self, row: Values) -> int:
        return (self._images if "image" in row else self._texts).weight(row)

    def __call__(self, row: Values, options: Options) -> Prepared:
        if len(row) != 1:
            raise InvalidInputError('send either "text" or "image"')
        if "image" in row:
            return Prepared([NOTHING | self._images(row, options).runs[0]], None, token_notes([NOTHING]))
        prepared = self._texts(row, options)
        ids = prepared.runs[0][IDS]
        if self._pad_id is not None:
            ids = np.pad(ids, ((0, 0), (0, self._length - ids.shape[1])), constant_values=self._pad_id)
        return Prepared([NOTHING | {IDS: ids}], None, prepared.notes)


TASK = TaskDefinition(
    method="embed",
    recognise=lambda config: CONFIG if config.architecture in DUAL_ENCODERS else None,
    preprocessor=TextOrImage,
    postprocessor=Embedder,
    check=read_image_config,
)
