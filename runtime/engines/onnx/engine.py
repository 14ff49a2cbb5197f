"""Runs ONNX models. One session serves every clone, so the weights are in memory once."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime as ort

from modelpool.runtime.core.errors import ConflictError, LoadError, ModelpoolError
from modelpool.runtime.core.phases import Phases
from modelpool.runtime.core.specs import Values
from modelpool.runtime.core.tracing import Operator, Profile
from modelpool.runtime.engines.contract import LoadOptions, Model, Runner
from modelpool.runtime.engines.faults import running
from modelpool.runtime.engines.onnx import graph, profile, providers
from modelpool.runtime.engines.onnx.arena import Arena, shared_arena
from modelpool.runtime.engines.onnx.divisions import with_checks
from modelpool.runtime.engines.onnx.faults import load_error, plain, run_error
from modelpool.runtime.engines.onnx.optimised import OptimisedCopy
from modelpool.runtime.engines.onnx.quantised import quantise
from modelpool.runtime.engines.onnx.runs import run_plainly, run_with_bfloat16
from modelpool.runtime.engines.onnx.sessions import open_session
from modelpool.runtime.engines.onnx.signature import describe
from modelpool.runtime.engines.onnx.staging import staged
from modelpool.runtime.engines.onnx.steps import find_crossing

logger = logging.getLogger(__name__)


def load(source: Path | bytes, options: LoadOptions, phases: Phases) -> Model:
    try:
        return _load(source, options, phases)
    except Exception as error:
        raise load_error(error) from error


def _load(source: Path | bytes, options: LoadOptions, phases: Phases) -> Model:
    with phases("verify"):
        if options.verification == "full":
            _check_fully(source)
        providers.prepare(options)
    if options.quantised:
        source = options.quantised
    elif options.precision == "int8":
        with phases("optimise"), staged(source) as files:
            source = quantise(files)
    with phases("verify"):
        copy = OptimisedCopy(source, providers.only_cpu(options.providers))
    arena, cache_fault = shared_arena(options.max_scratch), None

    def open_model(content: Path | bytes, optimised: bool) -> Model:
        with phases("verify"):
            parsed = graph.parse(content)
        with phases("map_weights" if optimised else "optimise"):
            session = arena.within_cap(partial(open_session, content, options, optimised=optimised))
        with phases("prepare"):
            model = OnnxModel(session, parsed.graph, copy, arena, options)
        model.maps_its_weights = optimised and providers.only_cpu(options.providers)
        return model

    if options.cache is not None:
        try:
            with phases("optimise"):
                cached = copy.keep_in(options.cache)
            return open_model(cached, optimised=True)
        except Exception as error:  # noqa: BLE001 - if the model is at fault, the next try says so
            copy.discard()
            cache_fault = plain(error)
    with phases("optimise"):
        content, optimised = _without_the_cache(source, copy, arena)
    model = open_model(content, optimised)
    if cache_fault:
        logger.warning("the load cache can't be used, so loading is slower: %s", cache_fault)
    return model


def _without_the_cache(source: Path | bytes, copy: OptimisedCopy, arena: Arena) -> tuple[Path | bytes, bool]:
    """The model to open, and whether it is already optimised."""
    if arena.cap is not None:
        return copy.path(), True  # weights that are not mapped would count against the cap, which is then not enforced
    if isinstance(source, Path) and graph.external_files(source):
        try:
            return copy.path(), True
        except OSError as error:
            if with_checks(source):
                raise
            logger.warning("%s runs from its own weights, so don't overwrite them: %s", source.name, error.strerror)
    return with_checks(source) or source, False


def _check_fully(source: Path | bytes) -> None:
    import onnx

    graph.parse(source)
    try:
        with staged(source) as files:
            onnx.checker.check_model(files, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise LoadError(f"it fails full verification: {' '.join(str(error).split())}") from error


class OnnxModel(Model):
    keeps_no_state, maps_its_weights = True, False

    def __init__(self, session: Any, parsed: Any, copy: OptimisedCopy, arena: Arena, options: LoadOptions) -> None:
        self.session, self.copy, self.arena, self.options = session, copy, arena, options
        method = describe(session, parsed)
        self.methods = {method.name: method}
        self.properties = _properties(session.get_modelmeta())
        takes_text = any(spec.dtype == "string" or spec.kind != "tensor" for spec in method.inputs)
        on_cpu = providers.only_cpu(options.providers)
        # Under a cap, any run may have to wait for another.
        self.bounded_cost = graph.has_bounded_cost(parsed) and not takes_text and arena.cap is None and on_cpu
        uses_bfloat16 = any(spec.dtype == "bfloat16" for spec in (*method.inputs, *method.outputs))
        self.execute = run_with_bfloat16 if uses_bfloat16 else run_plainly
        self._plan: list[Operator] | None = None

    def runner(self) -> Runner:
        return OnnxRunner(self, self.session)

    def wide_runner(self, threads: int) -> Runner | None:
        """A session's threads are fixed, so this is a second one that maps the same file."""
        if not self.maps_its_weights:
            return None
        opening = partial(open_session, self.copy.path(), replace(self.options, threads=threads))
        return OnnxRunner(self, self.arena.within_cap(partial(opening, optimised=True, spins=True)))

    def plan(self, method: str) -> list[Operator]:
        with _inspecting():
            self._plan = self._plan or profile.planned(graph.parse(self.copy.path()).graph, self.options.providers)
        return self._plan

    def crossing(self, method: str, fewer: Values, more: Values) -> str | None:
        with running():
            return find_crossing(self.copy.path(), fewer, more, self.execute is run_with_bfloat16)

    def scratch_bytes(self) -> int | None:
        try:
            return self.arena.idle_bytes()
        except OSError:  # there is no temporary folder
            return None

    def shrink(self) -> None:
        self.arena.shrink()

    def close(self) -> None:
        self.session = None
        self.copy.close()
        self.arena.shrink()


def _properties(meta: Any) -> dict[str, str]:
    standard = {"producer": meta.producer_name, "description": meta.description}
    return {key: value for key, value in standard.items() if value} | dict(meta.custom_metadata_map)


@contextmanager
def _inspecting() -> Iterator[None]:
    try:
        yield
    except ModelpoolError:
        raise
    except Exception as error:
        why = error.strerror if isinstance(error, OSError) else plain(error)
        raise ConflictError(f"plans and traces need the optimised model and a temporary folder: {why}") from error


class OnnxRunner(Runner):
    def __init__(self, model: OnnxModel, session: Any) -> None:
        self._model, self._session = model, session
        self._options = ort.RunOptions()
        self._execute = model.execute if model.arena.cap is None else partial(model.arena.within_cap, model.execute)

    def run(self, method: str, inputs: Values, outputs: Sequence[str]) -> Values:
        self._options.terminate = False  # it stays set after an interrupt
        try:
            return self._execute(self._session, inputs, outputs, self._options)
        except Exception as error:
            raise run_error(error) from error

    def trace(self, method: str, inputs: Values, outputs: Sequence[str]) -> tuple[Values, Profile]:
        self._options.terminate = False
        with _inspecting():
            plan = self._model.plan(method)
            return self._model.arena.within_cap(self._trace, plan, inputs, outputs)

    def _trace(self, plan: list[Operator], inputs: Values, outputs: Sequence[str]) -> tuple[Values, Profile]:
        model = self._model
        with profile.recording(model.copy.path(), model.options) as session:
            try:
                model.execute(session, inputs, outputs, self._options)
                results = model.execute(session, inputs, outputs, self._options)
            except Exception as error:
                raise run_error(error) from error
            return results, profile.measured(plan, *profile.last_run(session))

    def interrupt(self) -> None:
        self._options.terminate = True

    def close(self) -> None:
        self._session = None
