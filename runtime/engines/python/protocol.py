"""The names that the server and a handler's worker share."""

METHOD = "predict"
# Names of values that no parameter can have.
FOR_THE_MODEL, CARRIED, ANSWER = "for the model", "carried to after", "the answer"
STATE, STREAM = "\0state", "\0stream"
"""Beside a call's values: its session's dict, pickled, and the number of its generator."""
NEXT, CLOSE = "\0next", "\0close"
"""Methods, for a generator that has begun. A result with no values means that it has ended."""
