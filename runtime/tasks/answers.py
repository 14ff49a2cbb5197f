"""Question answering: the span of a context whose start and end have the highest logits."""

from collections.abc import Sequence

import numpy as np

from modelpool.runtime.core.errors import LoadError, quote
from modelpool.runtime.core.specs import Array, MethodSpec, Values
from modelpool.runtime.sources.pretrained import CONFIG
from modelpool.runtime.tasks.classification import softmax
from modelpool.runtime.tasks.config import TaskConfig
from modelpool.runtime.tasks.task import Options, Postprocessor, Prepared, TaskDefinition
from modelpool.runtime.tasks.text import TextInputs
from modelpool.runtime.tasks.tokens import Tokeniser, text_in
from modelpool.runtime.tasks.windows import Windows, read_in_windows

_LONGEST_ANSWER = 15


class QuestionAndContext(TextInputs):
    def __init__(self, config: TaskConfig, forward: MethodSpec) -> None:
        super().__init__(Tokeniser(config, forward, 2), ("question", "context"))

    def __call__(self, row: Values, options: Options) -> Prepared:
        question = self._tokeniser.enough_ids(text_in(row, "question"))
        return read_in_windows(self._tokeniser, text_in(row, "context"), options.get("doc_stride"), question)


class SpanFinder(Postprocessor):
    stage, outputs = "find span", ("start_logits", "end_logits")

    def __init__(self, config: TaskConfig, forward: MethodSpec) -> None:
        if not {*self.outputs} <= {*forward.output_names}:
            raise LoadError(f"the graph must give {quote(self.outputs)}, and gives {quote(forward.output_names)}")

    def __call__(self, results: Sequence[Values], context: Windows, options: Options) -> Values:
        longest = options.get("max_answer_len", _LONGEST_ANSWER)
        found = [
            _best_span(result["start_logits"][0], result["end_logits"][0], context.first, spans, longest)
            for result, spans in zip(results, context.spans, strict=True)
        ]
        # By logits, since a window that lacks the answer still shares out all its probability.
        _, score, start, end = max(found, key=lambda span: span[0], default=(0, 0, 0, 0))
        return {
            "answer": np.array([context.text[start:end]], object),
            "score": np.array([score], np.float32),
            "start": np.array([start]),
            "end": np.array([end]),
        }


def _best_span(
    starts: Array, ends: Array, first: int, spans: list[tuple[int, int]], longest: int
) -> tuple[float, float, int, int]:
    """Its logit, its probability and its characters. The run's first token, which means "no answer", has a share."""
    tokens = np.r_[0, first : first + len(spans)]
    starts, ends, places = starts[tokens], ends[tokens], np.arange(1, len(tokens))
    last = np.minimum(places[:, None] + np.arange(min(longest, len(spans))), len(spans))
    sums = starts[1:, None] + ends[last]
    row, column = divmod(int(sums.argmax()), sums.shape[1])
    start, end = row + 1, last[row, column]
    return sums[row, column], softmax(starts)[start] * softmax(ends)[end], spans[start - 1][0], spans[end - 1][1]


TASK = TaskDefinition(
    method="answer",
    recognise=lambda config: CONFIG if config.architecture.endswith("ForQuestionAnswering") else None,
    preprocessor=QuestionAndContext,
    postprocessor=SpanFinder,
)
