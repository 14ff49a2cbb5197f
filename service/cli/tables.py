"""Tables and progress bars for the terminal. Markup and escape codes in a model's own text are not interpreted."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from modelpool.service.formats.terminal import printable

Step = TypeVar("Step")


def progress(steps: Sequence[Step], title: str) -> Iterable[Step]:
    from rich.console import Console
    from rich.progress import track

    # Drawn only between steps, since a thread that redraws it would disturb the timing.
    return track(steps, title, auto_refresh=False, console=Console(stderr=True))


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(name, overflow="fold") for name in columns), box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*("" if cell is None else printable(cell) for cell in row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000
    console.print(f"\n{printable(title)}", style="bold")
    console.print(table)
