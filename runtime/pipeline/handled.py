"""A user's handler as steps: around a model, or as the whole model."""

from collections.abc import Callable
from dataclasses import replace
from operator import itemgetter
from time import perf_counter

from modelpool.runtime.batching.pool import Pool
from modelpool.runtime.core.errors import HandlerFailedError, LoadError, ModelpoolError
from modelpool.runtime.core.job import AwaitedJob, Job
from modelpool.runtime.core.methods import ModelInfo
from modelpool.runtime.core.servable import Servable, run_job
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.runtime.core.values import conform_all
from modelpool.runtime.engines.contract import HandlerSignature
from modelpool.runtime.engines.python.protocol import ANSWER, CARRIED, FOR_THE_MODEL, METHOD
from modelpool.runtime.engines.python.results import specs_of
from modelpool.runtime.library.samples import guesses
from modelpool.runtime.pipeline.composite import Composite
from modelpool.runtime.pipeline.handler_calls import HandlerCalls
from modelpool.runtime.pipeline.run import JobRunner, Step, Steps


class _Handled(Composite):
    """Where the worker can take a request all the way, only a traced one goes step by step."""

    def __init__(
        self, info: ModelInfo, steps: Steps, parts: list[Servable], handler: Pool, answer: Callable[[Values], Values]
    ) -> None:
        super().__init__(info, handler.limits, steps, [*parts, handler], answer)
        self._handler = handler
        self._answers_alone = _signature_of(handler).answers_alone and _caller_of(handler) is handler

    @property
    def depth(self) -> int:
        return max(super().depth, self._handler.depth * self._answers_alone)

    @property
    def is_idle(self) -> bool:
        return super().is_idle and not self._handler.depth

    def merge_limit(self, method: MethodSpec) -> int:
        if self._answers_alone and method is self.info.default:
            return self._handler.merge_limit(method)
        return super().merge_limit(method)

    def submit(self, job: Job) -> bool:
        return self._handler.submit(job) if self._takes_one_trip(job) else super().submit(job)

    def cancel(self, job: Job) -> None:
        (self._handler.cancel if self._takes_one_trip(job) else super().cancel)(job)

    def _takes_one_trip(self, job: Job) -> bool:
        return self._answers_alone and job.method == METHOD and not job.traced


def with_handler(model: Servable | None, handler: Pool) -> Composite:
    """The result owns both. Its outputs are known only once `try_handler` has run it."""
    signature = _signature_of(handler)
    inner = [*model.info.methods.values()] if model else []
    passes_a_stream_on = "after" not in signature.functions and any(one.streams for one in inner)
    method = MethodSpec(
        METHOD,
        signature.inputs,
        (),
        is_open_ended=True,
        streams=signature.yields or passes_a_stream_on,
        lists_results=signature.yields,
        keeps_state=signature.takes_state or bool(model and model.info.method(signature.models_method).keeps_state),
    )
    if model is None:
        info = ModelInfo("python", {METHOD: method}, method, method, handler=signature.functions)
        steps = Steps(Step(METHOD, _caller_of(handler), method=METHOD, give=_as_the_answer, streams=True))
        return _Handled(info, steps, [], handler, itemgetter(ANSWER))
    methods = {**model.info.methods, METHOD: method}
    info = replace(model.info, methods=methods, default=method, task=None, task_method=None, task_refusal=None)
    last = ANSWER if "after" in signature.functions else FOR_THE_MODEL
    steps = _around(model, handler, signature)
    return _Handled(replace(info, handler=signature.functions), steps, [model], handler, itemgetter(last))


async def try_handler(
    model: Servable | None, handler: Pool, example: Values | None, before: ModelInfo | None
) -> ModelInfo:
    """Learns its outputs from a run. Raises if it fails on the user's example, or on what the version before took.

    No caller's request is used, since the user's code may have effects.
    """
    handled = with_handler(model, handler)
    info, earlier = handled.info, before.examples.get(METHOD) if before and before.handler else None
    inherited = _fitting(info.default, earlier)
    tries = [example] if example else [*filter(None, [inherited]), *_made_up(info, _signature_of(handler))]
    for inputs in tries:
        try:
            answer = await run_job(handled, AwaitedJob(METHOD, inputs, (), perf_counter() + handler.limits.timeout))
        except (ModelpoolError, HandlerFailedError) as error:
            why = getattr(error, "summary", error)
            is_the_last_chance = bool(earlier) and not inherited and inputs is tries[-1]
            if inputs is example or _shows_a_fault(error, inputs is inherited, is_the_last_chance):
                raise LoadError(f"the trial run failed: {why}") from error
        else:
            method = replace(info.default, outputs=specs_of(answer))
            methods, examples = {**info.methods, METHOD: method}, {**info.examples, METHOD: inputs}
            return _with_the_task(replace(info, methods=methods, default=method, examples=examples), model)
    return replace(info, warning=f"its handler is untried, since made-up inputs didn't run: {why}")


def _with_the_task(info: ModelInfo, model: Servable | None) -> ModelInfo:
    """The task's routes go to the handler, if it takes the task's rows and gives the task's outputs."""
    if model is None or (task := model.info.task_method) is None or info.default.lists_results:
        return info
    rows = {name: value.repeat(2) if value.ndim else value for name, value in model.info.examples[task.name].items()}
    given = info.default.outputs_by_name
    gives_them = all(
        spec.name in given and (spec.kind == "json" or len(spec.shape or ()) == len(given[spec.name].shape or ()))
        for spec in task.outputs
    )
    if gives_them and _fitting(info.default, rows):
        return replace(info, task=model.info.task, task_method=info.default)
    return info


def _signature_of(handler: Pool) -> HandlerSignature:
    assert handler.program._handler is not None
    return handler.program._handler


def _caller_of(handler: Pool) -> JobRunner:
    signature = _signature_of(handler)
    return HandlerCalls(handler, signature) if signature.yields or signature.takes_state else handler


def _as_the_answer(answer: Values) -> Values:
    return {ANSWER: answer}


def _around(model: Servable, handler: Pool, signature: HandlerSignature) -> Steps:
    def call_the_model(values: Values) -> tuple[MethodSpec, Values]:
        if FOR_THE_MODEL in values:
            name, inputs = values[FOR_THE_MODEL]
            return model.info.methods[name], inputs
        method = model.info.method(signature.models_method)
        return method, {name: values[name] for name in method.inputs_by_name if name in values}

    def for_after(values: Values) -> Values:
        if (reads := signature.after_reads) is None:
            return dict(values)
        outputs = {name: value for name, value in values[FOR_THE_MODEL].items() if name in reads}
        return {name: values[name] for name in (*reads, CARRIED) if name in values} | {FOR_THE_MODEL: outputs}

    caller, has_after = _caller_of(handler), "after" in signature.functions
    steps = [Step("before", caller, method="before")] if "before" in signature.functions else []
    run = Step("run", model, (0,) * len(steps), call=call_the_model, give=lambda given: {FOR_THE_MODEL: given})
    steps.append(replace(run, streams=not has_after))
    if has_after:
        steps.append(
            Step("after", caller, (len(steps) - 1,), "after", read=for_after, give=_as_the_answer, streams=True)
        )
    return Steps(*steps)


def _shows_a_fault(error: Exception, ran_before: bool, would_replace_a_tried_version: bool) -> bool:
    """A ValueError may be a new rule of the owner's, and made-up values may break a sound handler."""
    if not isinstance(error, HandlerFailedError):
        return False
    return error.is_for_any_input or ran_before or (would_replace_a_tried_version and not error.is_a_lookup)


def _fitting(method: MethodSpec, inputs: Values | None) -> Values | None:
    try:
        return conform_all(method, inputs) if inputs else None
    except ModelpoolError:
        return None


def _made_up(info: ModelInfo, signature: HandlerSignature) -> list[Values]:
    """An input that the model has too is likeliest to run with the model's own example."""
    method, models_own = info.default, dict(info.examples.get(info.bare.name, {}))
    if len(arrays := [spec.name for spec in method.inputs if spec.shape is None]) == len(models_own) == 1:
        models_own = {arrays[0]: models_own.popitem()[1]}
    models_own |= next((info.examples[name] for name in info.examples if name != info.bare.name), {})  # a task's
    tries = [guess | signature.examples for guess in guesses(method)]
    models_own = {name: value for name, value in models_own.items() if _fitting(method, tries[0] | {name: value})}
    return [*filter(None, [_fitting(method, tries[0] | models_own)] if models_own else []), *tries]
