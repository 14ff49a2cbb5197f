"""Which versions are wanted. Pure: no files and no loading."""

from collections.abc import Collection


def preference(available: Collection[int], pinned: int | None) -> list[int]:
    """The order in which to try versions. The first that loads is the default.

    Under a pin that is the pinned one or nothing: another version never stands in for it.
    """
    newest_first = sorted(available, reverse=True)
    if pinned is None:
        return newest_first
    return [pinned, *(version for version in newest_first if version != pinned)] if pinned in available else []
