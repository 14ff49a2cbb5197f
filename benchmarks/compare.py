"""Runs the loads against several servers, in turns, and prints the medians: `python -m benchmarks.compare`."""

import argparse
import json
import os
import shlex
import statistics
import sys
import time
from collections import defaultdict

from benchmarks import BUILD, HERE, wire
from benchmarks.contenders import CONTENDERS, Contender, modelpool
from benchmarks.environments import environment
from benchmarks.loads import LOADS, expected_outputs, inputs_for, model_path
from benchmarks.process import CORES, free_port, running

COLUMNS = {
    "rps": ("req/s", ",.1f"),
    "p50_ms": ("p50 ms", ".3f"),
    "p99_ms": ("p99 ms", ".2f"),
    "cpu_ms": ("CPU ms/req", ".3f"),
    "pss_mb": ("PSS MB", ".0f"),
    "start_s": ("Start s", ".2f"),
}


def launch(contender: Contender, load_name: str, setting: str):
    load, workers = LOADS[load_name], int(setting[0])
    fields = {
        "bin": environment(contender.environment, contender.packages),
        "servers": HERE / "servers",
        "model": model_path(load.model),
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
    message, expected = style(inputs_for(load.model)), expected_outputs(load.model)
    with launch(contender, load_name, setting) as server:
        answer = server.first_answer(path, message)
        start_s = time.monotonic() - server.started
        if contender.runs_model:
            wire.check_outputs(answer, expected)
        server.settle()
        server.wrk(path, message, load.connections, 1)
        server.settle()
        cpu = server.cpu_seconds()
        result = server.wrk(path, message, load.connections, seconds)
        cpu, pss_mb = server.cpu_seconds() - cpu, server.pss_mb()
    if result["non_2xx"] or result["socket_errors"]:
        raise RuntimeError(f"requests failed under load: {result}")
    rates = {"rps": result["requests"] / result["seconds"], "cpu_ms": 1e3 * cpu / result["requests"]}
    return result | rates | {"pss_mb": pss_mb, "start_s": start_s}


def table(runs_by_server: dict[str, list[dict[str, float]]]) -> str:
    head = ["Server", *(title for title, _ in COLUMNS.values()), "req/s, least to most"]
    lines = [head, ["---", *["--:"] * (len(head) - 1)]]
    for name, runs in runs_by_server.items():
        cells = [
            format(statistics.median(run[key] for run in runs), style) if key in runs[0] else ""
            for key, (_, style) in COLUMNS.items()
        ]
        rates = [run["rps"] for run in runs]
        lines.append([name, *cells, f"{min(rates):,.1f} to {max(rates):,.1f}"])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--against", metavar="COMMIT", help="also run modelpool as it was at this commit")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=5)
    options = parser.parse_args()
    contenders = {name: CONTENDERS[name] for name in options.servers}
    if options.against:
        contenders[f"modelpool at {options.against}"] = modelpool(options.against)
    results = defaultdict(lambda: defaultdict(list))
    for load in options.loads:
        for _ in range(options.runs):
            for name, contender in contenders.items():
                if (setting := contender.settings.split()[list(LOADS).index(load)]) != "-":
                    results[load][name].append(run := measure(contender, load, setting, options.seconds))
                    print(f"{load} {name}: {run['rps']:,.1f} req/s", file=sys.stderr)
        print(f"\n{load}\n\n{table(results[load])}", flush=True)
        (BUILD / "results.json").write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
