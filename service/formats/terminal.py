"""Users' text on a terminal."""


def printable(value: object) -> str:
    """With line breaks and escape codes spelt out."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(value))
