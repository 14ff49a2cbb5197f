"""A handler that streams."""

COUNTING = """
import asyncio
from pathlib import Path

{kind} predict(count: int, size: int = 0, pause: float = 0, mark: str = "", fail_at: int = -1):
    at = -1
    try:
        for at in range(count):
            {sleep}(pause)
            if at == fail_at:
                raise ValueError("it broke")
            if mark:
                Path(mark).write_text(str(at))
            yield {{"at": at, "filler": "x" * size}}
    finally:
        if mark:
            Path(mark + ".ended").write_text(str(at))
"""


def counting(folder, is_async=False):
    """A handler that yields. It notes its progress in the file `mark`, and its end beside that."""
    forms = (
        {"kind": "async def", "sleep": "await asyncio.sleep"} if is_async else {"kind": "def", "sleep": "time.sleep"}
    )
    folder.mkdir(parents=True)
    (folder / "handler.py").write_text("import time" + COUNTING.format(**forms))
