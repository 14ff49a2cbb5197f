"""The names that the server and a handler's worker share."""

METHOD = "predict"
# Names of values that no parameter can have.
FOR_THE_MODEL, CARRIED, ANSWER = "for the model", "carried to after", "the answer"
