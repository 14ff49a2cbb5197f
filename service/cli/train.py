"""`modelpool train`."""

import tempfile
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from modelpool.runtime.core.errors import ModelpoolError
from modelpool.runtime.core.settings import explain
from modelpool.runtime.releases.training_records import Report, TrainingOptions
from modelpool.runtime.sources.layout import one_version
from modelpool.runtime.system.cgroup import cpu_budget
from modelpool.runtime.workers.forking import Launch
from modelpool.runtime.workers.worker import Worker
from modelpool.service.cli.arguments import File
from modelpool.service.cli.flags import given, with_flags
from modelpool.service.cli.tables import print_table
from modelpool.service.formats.terminal import printable

Data = Annotated[
    Path, typer.Argument(metavar="DATA", exists=True, dir_okay=False, help="An .npz or JSON file of labelled rows.")
]
Out = Annotated[Path, typer.Option("--out", "-o", dir_okay=False, help="Where to write the trained model.")]


@with_flags(TrainingOptions)
def train(file: File, data: Data, out: Out, **flags: Any) -> None:
    """Fine-tune a model's last layers on labelled rows."""
    from modelpool.service.training.jobs import TRAINER

    try:
        options = TrainingOptions(**given(flags))
    except ValidationError as error:
        raise ModelpoolError(explain(error, TrainingOptions)) from None
    model, cpus = one_version(file).manifest.main, cpu_budget()
    if out.suffix.lower() != model.suffix.lower():
        raise ModelpoolError(f"the trained model has the same format, so its name must end in {model.suffix}")
    if out.exists() and out.samefile(model):
        raise ModelpoolError("the trained model would overwrite the original; give -o another name")
    with closing(Worker(Launch(cpus))) as worker:
        worker.call(TRAINER, model, data, options, cpus)
        _follow(worker)
        report = _save(worker, out)
    _print(report)
    if report.best_epoch == options.epochs:
        print("The loss was still falling, so more --epochs may help.")
    print(printable(f"Wrote {out}"))


def _follow(worker: Worker) -> None:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    with Progress(*Progress.get_default_columns()[:2], MofNCompleteColumn(), console=Console(stderr=True)) as bars:
        rows, passes = bars.add_task("Frozen layers"), bars.add_task("Epochs", visible=False)
        while news := worker.call("advance"):
            progress, epochs = news
            if progress.phase == "features":
                bars.update(rows, completed=progress.done, total=progress.total)
            else:
                title = f"Epochs, held-out loss {epochs[-1].held_out_loss:.4g}"
                bars.update(rows, visible=False)
                bars.update(passes, completed=progress.done, total=progress.total, description=title, visible=True)


def _save(worker: Worker, out: Path) -> Report:
    """By a rename, so that a server that watches the folder never sees half a file."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=out.parent) as folder:
            report: Report = worker.call("save", draft := Path(folder, out.name))
            draft.replace(out)
    except OSError as error:
        raise ModelpoolError(f"{out}: {error.strerror}") from None
    return report


def _print(report: Report) -> None:
    rows = [
        [when, f"{scores.loss:.4g}", None if scores.accuracy is None else f"{scores.accuracy:.1%}"]
        for when, scores in (("Before", report.before), ("After", report.after))
    ]
    print_table(f"On {report.held_out_rows} held-out rows", ["", "Loss", "Accuracy"], rows)
    if report.best_epoch:
        print(f"Trained on {report.training_rows} rows, and kept epoch {report.best_epoch} of {len(report.epochs)}.")
    else:
        print("No epoch lowered the held-out loss, so the weights are unchanged.")
