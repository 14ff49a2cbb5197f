"""Exports a transformers model to ONNX, and checks the graph. Only a worker process imports this."""

import inspect
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", ORT_DISABLE_TELEMETRY="1")

import numpy as np
import onnxruntime as ort
import torch
import transformers

from modelpool.runtime.core.errors import LoadError, quote
from modelpool.runtime.engines.faults import failing_as
from modelpool.runtime.sources.pretrained import CONFIG, EXPORT_RECORD, GRAPHS, MODULES, read_json

_NO_REMOTE_CODE = {"trust_remote_code": False, "local_files_only": True}
_TOLERANCE = 1e-4  # of an output's largest value, or absolute below 1
_OUTPUTS = ("logits", "pred_boxes", "start_logits", "end_logits", "last_hidden_state", "pooler_output")
_GENERATIVE_SUFFIXES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "EncoderDecoderModel")
_WORDS = "Stocks fell while a small café in Zürich served 12 cats, and nobody minded the rain at all.".split()  # noqa: SIM905
_LONGEST_CHECKED = 512


class Exporter:
    def __init__(self, source: Path, target: Path) -> None:
        self._graph = target / GRAPHS[0]
        with failing_as(LoadError, "transformers can't load it"):
            self._model, lacks_pooler = _load(source)
            self._takes_images = self._model.main_input_name == "pixel_values"
            if self._takes_images:
                self._processor = transformers.AutoImageProcessor.from_pretrained(source, **_NO_REMOTE_CODE)
            elif self._model.main_input_name == "input_ids":
                self._processor = transformers.AutoTokenizer.from_pretrained(source, **_NO_REMOTE_CODE)
                # Given no vocabulary, transformers makes one up, in which every word is unknown.
                if self._processor.get_vocab().keys() - self._processor.get_added_vocab().keys():
                    self._processor.backend_tokenizer.save(str(target / "tokenizer.json"))
            else:
                raise LoadError(f"only text and image models are exported, and it takes {self._model.main_input_name}")
            self._samples = list(self._sample_images() if self._takes_images else self._sample_texts())
            with torch.no_grad():
                given = self._model(**self._samples[0])
        self._outputs = [name for name in _OUTPUTS if given.get(name) is not None]
        if "last_hidden_state" not in self._outputs[:1]:  # a head's own outputs are all that its callers read
            self._outputs = [name for name in self._outputs if name not in _OUTPUTS[-2:]]
        elif lacks_pooler or not self._takes_images:
            self._outputs = self._outputs[:1]

    def write(self) -> None:
        first = self._samples[0]
        shapes = {name: self._dynamic_axes(name) for name in first}
        with failing_as(LoadError, "torch can't export it"):
            program = torch.onnx.export(
                _PositionalModel(self._model, list(first), self._outputs).eval(),
                tuple(first.values()),
                input_names=list(first),
                output_names=self._outputs,
                dynamic_shapes=(tuple(shapes.values()),),
                verbose=False,
            )
            program.save(self._graph, external_data=True)

    def check(self) -> float:
        """The largest difference from the original, which is also recorded beside the graph."""
        options, largest = ort.SessionOptions(), 0.0
        options.intra_op_num_threads = torch.get_num_threads()
        with failing_as(LoadError, "the exported graph doesn't run"), torch.no_grad():
            session = ort.InferenceSession(self._graph, options, providers=["CPUExecutionProvider"])
            for sample in self._samples:
                original = self._model(**sample)
                answers = session.run(
                    self._outputs, {one.name: sample[one.name].numpy() for one in session.get_inputs()}
                )
                for name, answer in zip(self._outputs, answers, strict=True):
                    expected = original[name].numpy()
                    difference = float(np.abs(answer - expected).max()) if answer.shape == expected.shape else np.inf
                    if not difference <= _TOLERANCE * max(1, np.abs(expected).max()):
                        shape = list(next(iter(sample.values())).shape)
                        raise LoadError(f"the exported {quote(name)} is off by {difference:.1e} at the shape {shape}")
                    largest = max(largest, difference)
        versions = {"torch": torch.__version__, "transformers": transformers.__version__}
        self._graph.with_name(EXPORT_RECORD).write_text(json.dumps(versions | {"largest_difference": largest}))
        return largest

    def _dynamic_axes(self, name: str) -> dict[int, str]:
        if not self._takes_images:
            return {0: "batch", 1: "tokens"}
        shapes = [sample[name].shape for sample in self._samples]
        sides = {2: "height", 3: "width"}
        return {0: "batch"} | (sides if len({shape[1:] for shape in shapes}) > 1 else {})

    def _sample_texts(self) -> Iterator[dict[str, Any]]:
        """A padded batch comes first, since the export would fix an axis of size 1."""
        tokenizer, parameters = self._processor, inspect.signature(self._model.forward).parameters
        positions = getattr(self._model.config, "max_position_embeddings", 0) - 2
        longest = min(tokenizer.model_max_length, _LONGEST_CHECKED, positions if positions > 0 else _LONGEST_CHECKED)
        for counts in ([3, 17, 9], [0], [2], [longest], [70, 5, 31, 70, 1]):
            texts = [" ".join((_WORDS * count)[count : 2 * count]) for count in counts]
            pairs = texts[::-1] if len(counts) > 3 else None
            encoded = tokenizer(texts, pairs, padding=True, truncation=True, max_length=longest, return_tensors="pt")
            if encoded["input_ids"].numel():  # with no special tokens, an empty text has none at all
                yield {name: tensor for name, tensor in encoded.items() if name in parameters}

    def _sample_images(self) -> Iterator[dict[str, Any]]:
        from PIL import Image

        random = np.random.default_rng(0)
        for count, size in ((2, (300, 400)), (1, (500, 333)), (3, (240, 240))):
            noise = [Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)) for _ in range(count)]
            prepared = self._processor([image.resize(size) for image in noise], return_tensors="pt")
            yield {"pixel_values": prepared["pixel_values"]}


class _PositionalModel(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.model, self._inputs, self._outputs = model, inputs, outputs

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        answer = self.model(**dict(zip(self._inputs, tensors, strict=True)))
        return tuple(answer[name] for name in self._outputs)


def _load(source: Path) -> tuple[Any, bool]:
    """The model, and whether its pooler's weights are missing from the file, so that the pooler must not be used."""
    config = read_json(source, CONFIG)
    name = config["architectures"][0]
    is_encoder = name.endswith(("ForMaskedLM", "ForPreTraining")) or any(
        module.get("type", "").endswith("Pooling") for module in read_json(source, MODULES, list)
    )
    if "auto_map" in config or not hasattr(transformers, name):
        raise LoadError(f"{quote(name)} needs the repository's own code, which is never run")
    if name.endswith(_GENERATIVE_SUFFIXES) and not is_encoder:
        raise LoadError(f"{quote(name)} generates text, which is not supported")
    model, report = (transformers.AutoModel if is_encoder else getattr(transformers, name)).from_pretrained(
        source,
        use_safetensors=True,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
        **_NO_REMOTE_CODE,
    )
    # transformers fills what is missing with random numbers.
    missing = [key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")]
    if needed := sorted(key for key in missing if not key.startswith("pooler.")):
        raise LoadError(f"{quote(name)} needs weights that are not in the file: {quote(needed)}")
    model.config.use_cache, model.config.return_dict = False, True
    return model.eval(), bool(missing)
