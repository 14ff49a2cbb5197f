"""`modelpool tune`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from zipfile import is_zipfile

import typer

from modelpool.runtime.core.errors import LoadError, ModelpoolError
from modelpool.runtime.core.settings import TUNABLE, PoolOptions, Tuned, read_settings
from modelpool.runtime.engines.contract import LoadOptions
from modelpool.runtime.sources.layout import one_version
from modelpool.runtime.system.cgroup import cpu_budget
from modelpool.service.cli.arguments import File, TrustModels, cache_for
from modelpool.service.cli.tables import print_table, progress
from modelpool.service.formats.terminal import printable

if TYPE_CHECKING:
    from modelpool.runtime.tools.tuning.search import Result


def tune(
    file: File,
    max_latency: Annotated[
        float | None, typer.Option(min=0.001, help="A limit on p99, in milliseconds. Default: go for throughput.")
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="Try lower precision too, up to this relative error, such as 0.02.")
    ] = None,
    example: Annotated[
        Path | None,
        typer.Option(exists=True, help="A .npz, a file of texts or a folder of images. Default: the example file."),
    ] = None,
    seconds: Annotated[float, typer.Option(min=0.01, help="How long each trial runs.")] = 1,
    cpus: Annotated[int | None, typer.Option(min=1, envvar="MODELPOOL_CPUS", help="As for serve.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the table, and write nothing.")] = False,
    trust_models: TrustModels = False,
) -> None:
    """Find the best way to run a model on this machine, and write it to the model's settings file."""
    from modelpool.runtime.environments.building import environment_for
    from modelpool.runtime.library.quantised import read_record
    from modelpool.runtime.library.tuned import identity
    from modelpool.runtime.sources.places import QUANTISED
    from modelpool.runtime.sources.settings_file import set_line, write_whole, written_in
    from modelpool.runtime.tools.tuning.search import IN_FLOAT, Search

    found = (stored := one_version(file)).manifest
    samples = example if example and (example.is_dir() or not is_zipfile(example)) else None
    found, cpus = replace(found, example=found.example if samples else example or found.example), cpus or cpu_budget()
    loading = LoadOptions(trust=trust_models, cache=cache_for(found))
    loading = replace(loading, environment=environment_for(found, loading))
    options, path = read_settings(found.settings, PoolOptions()), stored.settings_path
    fixed, limit = written_in(path).keys() & TUNABLE, max_latency and max_latency / 1e3
    if replaces_int8 := tolerance is not None and found.quantised and not dry_run:
        try:
            read_record(found.main.with_suffix(QUANTISED))
        except LoadError as error:
            raise LoadError(f"{found.main.stem}{QUANTISED} is in the way: {error}; move it or delete it") from None
    search = Search(found, options, fixed, cpus, loading, seconds, limit, tolerance, samples)
    winner = search.run(progress)
    rows = [
        _row(result, "chosen" if result is winner else "", result is search.results[0]) for result in search.results
    ]
    columns = [*map(str.capitalize, TUNABLE), "In flight", "req/s", "p99 ms", "Error", ""]
    print_table(f"{found.main.name} on {cpus} CPUs", columns, rows)
    if tolerance is not None:
        print(f"The errors are on {search.held_out} samples that played no part in calibration.")
    if winner is None:
        raise ModelpoolError(
            f"no way to run it has a p99 within {max_latency:g} ms, so nothing is written; raise --max-latency"
        )
    if fixed:
        print(printable(f"Left as {path.name} sets them: {', '.join(sorted(fixed))}"))
    if not dry_run:
        kept, graph = found.main.with_suffix(QUANTISED), search.graph_to_keep(winner)
        left_out = {*fixed, *((IN_FLOAT, "precision") if graph else ())}  # the file says that, on any CPU
        choice = {key: value for key, value in winner.choice.items() if key not in left_out}
        if graph:
            write_whole(kept, lambda: graph)
            print(printable(f"Wrote {kept}"))
        elif replaces_int8:
            kept.unlink()
            print(printable(f"Removed {kept}"))
        tuned = Tuned.model_validate(choice | identity(found, cpus) | {"error": f"{winner.error:.2g}"})
        set_line(path, "tuned", tuned.model_dump(exclude_none=True))
        print(printable(f"Wrote {path}"))


def _row(result: "Result", verdict: str, is_default: bool) -> list[object]:
    speed = result.speed
    figures = [speed.in_flight, f"{speed.rate:,.1f}", f"{speed.p99 * 1e3:.2f}"] if speed else [None] * 3
    layers = [f"{key}: {value}" for key, value in result.choice.items() if key not in TUNABLE]
    note = ", ".join(filter(None, ["the defaults" * is_default, verdict, *layers, result.agreement, result.objection]))
    return [*map(result.choice.get, TUNABLE), *figures, None if result.error is None else f"{result.error:.2g}", note]
