"""Turns a folder of safetensors into one with an ONNX graph. torch runs in a process of its own."""

import logging
import shutil
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from modelpool.runtime.core.errors import EngineError, LoadError, missing_extra, quote
from modelpool.runtime.sources.manifest import Manifest
from modelpool.runtime.sources.pretrained import CONFIG, DESCRIPTIONS, GRAPHS, read_json
from modelpool.runtime.system.cache import Cache, kept
from modelpool.runtime.system.cgroup import cpu_budget
from modelpool.runtime.system.fingerprint import digest
from modelpool.runtime.workers.forking import Launch
from modelpool.runtime.workers.worker import Worker

logger = logging.getLogger(__name__)

_RECIPE = b"export 2"  # change it when the same weights would give another graph


class Exported:
    """The graph for some weights: in the cache if that can be written, and otherwise in a temporary folder.

    It lasts as long as this object. The key is the files' content, so a hub commit is exported once.
    """

    def __init__(self, manifest: Manifest, cache: Cache | None) -> None:
        files = [manifest.main, *manifest.companions, *manifest.descriptions]
        self._holder, folder = kept(cache, lambda: digest([_RECIPE, *files]), partial(export, manifest.main.parent))
        self.path = folder / GRAPHS[0]


def export(source: Path, target: Path) -> None:
    """Fills a folder that exists. Raises unless the graph gives the original's answers."""
    if "pretrained_cfg" in read_json(source, CONFIG):
        raise LoadError("timm's models are not exported; use torch.onnx.export, and serve the file that it writes")
    if not (architectures := read_json(source, CONFIG).get("architectures")):
        raise LoadError(f'{CONFIG} must be beside it and name its "architectures", as transformers writes it')
    if not all(map(find_spec, ("torch", "transformers", "onnxscript"))):
        raise LoadError(f"there is no ONNX graph, and exporting one {missing_extra('export')}")
    for name in (*DESCRIPTIONS, "model.toml"):
        if (source / name).is_file():
            (target / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, target / name)
    with closing(Worker(Launch(cpu_budget()))) as worker:
        try:
            logger.info("exporting %s, step 1 of 3: reading the weights", quote(architectures[0]))
            worker.call(f"{__package__}.exporter:Exporter", source, target)
            logger.info("step 2 of 3: writing the ONNX graph, which can take a minute or two")
            worker.call("write")
            logger.info("step 3 of 3: checking the graph against the original")
            logger.info("exported; the largest difference is %.1e", worker.call("check"))
        except EngineError as error:
            raise LoadError(f"it can't be exported: {error}") from error
