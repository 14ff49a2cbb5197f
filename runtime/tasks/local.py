"""A task with no server: the same steps, one row after another, in the caller's thread."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter

from modelpool.runtime.core.errors import ModelpoolError
from modelpool.runtime.core.methods import ModelInfo
from modelpool.runtime.core.rows import join_rows, naming_the_row, split_rows
from modelpool.runtime.core.specs import Values
from modelpool.runtime.core.tracing import Operator, Profile, Span
from modelpool.runtime.engines.contract import Model, Runner
from modelpool.runtime.tasks.task import Task


def info_with_task(info: ModelInfo, task: Task) -> ModelInfo:
    methods, examples = (
        {**info.methods, task.method.name: task.method},
        {**info.examples, task.method.name: task.front.example()},
    )
    if task.forward.is_for_its_task:
        methods, examples = {task.method.name: task.method}, {task.method.name: examples[task.method.name]}
        info = replace(info, bare=task.method)
    described = replace(info, task=task.name, task_method=task.method, decided=task.decided, labels=task.labels)
    return replace(described, methods=methods, default=task.method, examples=examples)


class TaskModel(Model):
    """Adds the task's method to a model, which it owns."""

    def __init__(self, model: Model, task: Task) -> None:
        self._model, self._task = model, task
        self.methods = {**model.methods, task.method.name: task.method}
        self.properties, self.shares_weights = model.properties, model.shares_weights

    def runner(self) -> Runner:
        return TaskRunner(self._model.runner(), self._task)

    def plan(self, method: str) -> list[Operator]:
        return self._model.plan(self._underlying(method))

    def prepare(self, method: str) -> None:
        self._model.prepare(self._underlying(method))

    def scratch_bytes(self) -> int | None:
        return self._model.scratch_bytes()

    def shrink(self) -> None:
        self._model.shrink()

    def close(self) -> None:
        self._model.close()

    def _underlying(self, method: str) -> str:
        return self._task.forward.name if method == self._task.method.name else method


class TaskRunner(Runner):
    def __init__(self, runner: Runner, task: Task) -> None:
        self._runner, self._task = runner, task

    def run(self, method: str, inputs: Values, outputs: Sequence[str]) -> Values:
        if method != (task := self._task).method.name:
            return self._runner.run(method, inputs, outputs)
        forward, answers = partial(self._runner.run, task.forward.name, outputs=task.back.outputs), []
        for index, row in enumerate(rows := split_rows(task.method, inputs)):
            try:
                answers.append(task.run_row(forward, row, {}))
            except ModelpoolError as error:
                raise naming_the_row(error, index, len(rows)) from error.__cause__
        return join_rows(task.method, answers, outputs)

    def trace(self, method: str, inputs: Values, outputs: Sequence[str]) -> tuple[Values, Profile]:
        """The profile is that of the first row's first run."""
        if method != (task := self._task).method.name:
            return self._runner.trace(method, inputs, outputs)
        answer, started = self.run(method, inputs, outputs), perf_counter()
        if not (rows := split_rows(task.method, inputs)):
            return answer, Profile([], 0)
        prepared, front_us = task.front(rows[0], {}), (perf_counter() - started) * 1e6
        traced = [self._runner.trace(task.forward.name, run, task.back.outputs) for run in prepared.runs]
        profile, started = traced[0][1] if traced else Profile([], 0), perf_counter()
        task.back([values for values, _ in traced], prepared.context, {})
        back_us = (perf_counter() - started) * 1e6
        spans = [Span(task.front.stage, Profile([], front_us)), Span("run", profile, (0,))]
        return answer, Profile.of_steps([*spans, Span(task.back.stage, Profile([], back_us), (1,))])

    def clear_intermediates(self) -> None:
        self._runner.clear_intermediates()

    def shrink(self) -> None:
        self._runner.shrink()

    def interrupt(self) -> None:
        self._runner.interrupt()

    def close(self) -> None:
        self._runner.close()
