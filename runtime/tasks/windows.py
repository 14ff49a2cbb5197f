"""Reads a text that is longer than the model in overlapping windows."""

from collections.abc import Iterator
from typing import NamedTuple

from modelpool.runtime.core.errors import InvalidInputError
from modelpool.runtime.tasks.task import Prepared
from modelpool.runtime.tasks.tokens import Tokeniser, token_notes

OVERLAP = 128
"""The tokens that neighbouring windows share."""


class Windows(NamedTuple):
    text: str
    spans: list[list[tuple[int, int]]]
    """For each run, the characters of each of the text's tokens."""
    first: int
    """Where those tokens begin in a run."""


def read_in_windows(tokeniser: Tokeniser, text: str, overlap: int | None, *question: list[int]) -> Prepared:
    ids, spans = tokeniser.ids_and_spans(text)
    room, asked = tokeniser.room(len(question) + 1), sum(map(len, question))
    if asked + len(ids) > room and asked > room // 2:
        raise InvalidInputError(f"beside so long a context, the question may have at most {room // 2} tokens")
    parts = [*_windows(len(ids), room - asked, overlap)]
    runs = [tokeniser.inputs(*question, ids[part]) for part in parts]
    context = Windows(text, [spans[part] for part in parts], tokeniser.start_of_last(*question))
    return Prepared(runs, context, token_notes(runs))


def _windows(count: int, size: int, overlap: int | None = None) -> Iterator[slice]:
    """Cover `count` tokens, as the tokenizers library does with a stride."""
    overlap = min(OVERLAP, size // 2) if overlap is None else overlap
    if overlap > size // 2 and count > size:
        raise InvalidInputError(f"the stride must be at most {size // 2}, which is half a window")
    for start in range(0, count, max(1, size - overlap)):
        yield slice(start, min(start + size, count))
        if start + size >= count:
            break
