"""Runs the loads against several servers, in turns, and prints the medians: `python -m benchmarks.compare`."""

import argparse
import os
import shlex
import sys
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from random import Random

from benchmarks import (
    HERE,
    generation,
    hub_tasks,
    platform_loads,
    race,
    report,
    tables_and_python,
    text_and_images,
    wire,
)
from benchmarks.contenders import CONTENDERS, Contender, modelpool
from benchmarks.direct import calls_a_second
from benchmarks.environments import environment
from benchmarks.loads import LOADS, engine_call, expected_outputs, model_path, varied
from benchmarks.process import CORES, free_port, running
from benchmarks.race import ENGINE_ALONE

RACES = text_and_images.RACES | hub_tasks.RACES | tables_and_python.RACES | platform_loads.RACES


def launch(contender: Contender, load_name: str, setting: str, model: Path):
    load, workers = LOADS[load_name], int(setting[0])
    fields = {
        "bin": environment(contender.environment, contender.packages),
        "servers": HERE / "servers",
        "model": model,
        "port": free_port(),
        "port2": free_port(),
        "workers": workers,
        "batch": max(2, load.connections // max(1, workers)) if "b" in setting else 1,
    }
    env = {name.upper(): str(fields[name]) for name in ("model", "port", "workers", "batch")} | {
        "ORT_THREADS": str(1 if load.model == "forest" else max(1, CORES // max(1, workers))),
        "INLINE": "1" if "i" in setting else "",
        "WIRE": "binary" if load.binary else "json",
        "PYTHONPATH": str(fields["servers"]),
        "PATH": f"{fields['bin']}{os.pathsep}{os.environ['PATH']}",
    }
    env |= {name: value.format(**fields) for name, value in contender.env.items()}
    return running([word.format(**fields) for word in shlex.split(contender.command)], fields["port"], env)


def measure(contender: Contender, load_name: str, setting: str, seconds: int) -> dict[str, float]:
    load = LOADS[load_name]
    path, style = contender.binary if load.binary else contender.json
    messages, expected = varied(load.model, style), expected_outputs(load.model)
    with launch(contender, load_name, setting, model_path(load.model)) as server:
        answer = server.first_answer(path, messages[0])
        start_s = time.monotonic() - server.started
        if contender.runs_model:
            wire.check_outputs(answer, expected, 1e-4)
        server.settle()
        server.wrk(path, messages, load.connections, 1)
        server.settle()
        cpu = server.cpu_seconds()
        result = server.wrk(path, messages, load.connections, seconds)
        cpu, pss_mb = server.cpu_seconds() - cpu, server.pss_mb()
    if result["non_2xx"] or result["socket_errors"]:
        raise RuntimeError(f"requests failed under load: {result}")
    rates = {"rps": result["requests"] / result["seconds"], "cpu_ms": 1e3 * cpu / result["requests"]}
    return result | rates | {"pss_mb": pss_mb, "start_s": start_s}


def measure_engine(load_name: str, seconds: int) -> dict[str, float]:
    load = LOADS[load_name]
    # The batches that the load's connections could make, in the few cases where batches are faster.
    rows = 1 if load.model == "resnet50" else max(1, load.connections // CORES)
    processes = min(CORES, load.connections)
    return {"rps": rows * calls_a_second(partial(engine_call, load.model, rows), seconds, processes)}


def take_turns(load: str, contenders: dict[str, Contender], alone: bool, runs: int, seconds: int) -> report.Runs:
    results = defaultdict(list)
    for turn in range(runs):
        # No server always follows the same one, whose exit may still be using the machine.
        for name, contender in Random(turn).sample([*contenders.items()], len(contenders)):
            if (setting := contender.settings.split()[list(LOADS).index(load)]) != "-":
                results[name].append(run := measure(contender, load, setting, seconds))
                print(f"{load} {name}: {run['rps']:,.1f} req/s", file=sys.stderr)
        if alone:
            results[ENGINE_ALONE].append(measure_engine(load, seconds))
    return {name: results[name] for name in (*contenders, ENGINE_ALONE) if name in results}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", nargs="+", help="Default: all that take part in a load")
    parser.add_argument("--loads", nargs="+", choices=[*LOADS, *RACES, "W17"], default=[*LOADS, *RACES, "W17"])
    parser.add_argument("--against", metavar="COMMIT", help="also run modelpool as it was at this commit")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=5)
    options = parser.parse_args()
    servers = options.servers or [*CONTENDERS, ENGINE_ALONE]
    contenders = {name: CONTENDERS[name] for name in servers if name in CONTENDERS}
    if options.against:
        contenders[f"modelpool at {options.against}"] = modelpool(options.against)
    for load in options.loads:
        if load == "W17":
            results = generation.run(options.runs)
        elif load in RACES:
            results = race.run(RACES[load](), options.servers, options.runs, options.seconds)
        else:
            results = take_turns(load, contenders, ENGINE_ALONE in servers, options.runs, options.seconds)
        print(f"\n{load}\n\n{report.table(results)}", flush=True)
        if not options.servers and options.runs >= 3 and not options.against:
            report.keep(load, results)


if __name__ == "__main__":
    main()
