"""Makes users' text safe to print on a terminal."""


def printable(value: object) -> str:
    """The value as text, with line breaks and control characters escaped."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(value))
