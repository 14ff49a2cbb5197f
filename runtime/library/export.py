"""Turns a folder of safetensors into one with a graph. torch runs in a process of its own."""

import logging
import shutil
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path

from modelpool.runtime.core.errors import EngineError, LoadError, missing_extra, quote
from modelpool.runtime.engines.genai.protocol import graph_in
from modelpool.runtime.sources.manifest import Manifest
from modelpool.runtime.sources.pretrained import (
    CONFIG,
    DESCRIPTIONS,
    GRAPHS,
    architecture_in,
    first_module,
    folder_of,
    modules_in,
    needs_whole_export,
    read_json,
)
from modelpool.runtime.system.cache import Cache, kept
from modelpool.runtime.system.cgroup import cpu_budget
from modelpool.runtime.system.fingerprint import digest
from modelpool.runtime.workers.forking import Launch
from modelpool.runtime.workers.worker import Worker

logger = logging.getLogger(__name__)

_ENCODER_DECODERS = ("ForConditionalGeneration", "EncoderDecoderModel")
_UNEXPORTED_MODULES = ("Router", "Asym", "WordEmbeddings", "BoW", "SparseStaticEmbedding", "MultiVectorMask")
_RECIPE = b"export 3"  # change it when the same weights would give another graph


class Exported:
    """The graph for some weights: in the cache if that can be written, and otherwise in a temporary folder.

    It lasts as long as this object. The key is the files' content, so a hub commit is exported once.
    """

    def __init__(self, manifest: Manifest, cache: Cache | None) -> None:
        files = [manifest.main, *manifest.companions, *manifest.descriptions]
        source = folder_of(manifest.main) or manifest.main.parent
        self._holder, folder = kept(cache, lambda: digest([_RECIPE, *files]), partial(export, source))
        self.path = folder / (graph_in(source) or GRAPHS[0])


def check_before_export(source: Path) -> None:
    """Going by the config files alone: raises if the weights can't be exported, and warns if they will have no task."""
    from modelpool.runtime.core.settings import TaskSettings
    from modelpool.runtime.tasks.reading import foresee_refusal

    config, kinds = read_json(inner := first_module(source), CONFIG), [kind for kind, _ in modules_in(source)]
    name = architecture_in(inner)
    if unexported := [kind for kind in kinds if kind in _UNEXPORTED_MODULES]:
        raise LoadError(f"the module {unexported[0]} in modules.json is not supported")
    if not (name or "pretrained_cfg" in config or kinds[:1] == ["StaticEmbedding"]):
        raise LoadError(f'{CONFIG} must be beside it and name its "architectures", as transformers writes it')
    if "auto_map" in config:
        raise LoadError(f"{quote(name)} needs the repository's own code, which is never run")
    if (generates := graph_in(source)) is None and name.endswith(_ENCODER_DECODERS) and len(kinds) < 2:
        raise LoadError(f"{quote(name)} generates text from an encoder's output, which is supported only for Whisper")
    if generates and not all(map(find_spec, ("openvino_genai", "torch", "transformers"))):
        raise LoadError(f"{quote(name)} generates text, which {missing_extra('generate')}")
    needed = ["torch", "transformers", "onnxscript", *["sentence_transformers"] * needs_whole_export(source)]
    is_timms = "pretrained_cfg" in config or (config.get("backbone") and config.get("use_timm_backbone", True))
    if (is_timms or "timm" in str(config.get("backbone_config"))) and not find_spec("timm"):
        raise LoadError(f"there is no ONNX graph, and exporting one {missing_extra('timm')}")
    if not all(map(find_spec, needed)):
        raise LoadError(f"there is no ONNX graph, and exporting one {missing_extra('export')}")
    if refusal := foresee_refusal(source, TaskSettings()):
        if generates or needs_whole_export(source):
            raise LoadError(refusal)
        logger.warning("unless its settings name a task, %s will take only tensors, since %s", quote(name), refusal)


def export(source: Path, target: Path) -> None:
    """Fills a folder that exists. Raises unless the graph gives the original's answers."""
    check_before_export(source)
    names = [*DESCRIPTIONS, "model.toml", *(f"{path}/{CONFIG}" for _, path in modules_in(source)[1:] if path)]
    for folder, name in product((source, first_module(source)), names):
        if (folder / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / name, target / name)
    with closing(Worker(Launch(cpu_budget()))) as worker:
        try:
            logger.info("exporting %s, step 1 of 3: reading the weights", quote(architecture_in(target) or "the model"))
            module = "generators" if graph_in(source) else "exporter"
            worker.call(f"{__package__}.exporters.{module}:Exporter", source, target)
            logger.info("step 2 of 3: writing the graph, which can take a minute or two")
            worker.call("write")
            logger.info("step 3 of 3: checking the graph against the original")
            logger.info("exported; the largest difference is %.1e", worker.call("check"))
        except EngineError as error:
            raise LoadError(f"it can't be exported: {error}") from error
