"""`modelpool push`, `shadow`, `canary`, `status`, `promote`, `rollback` and `discard`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from modelpool.runtime.core.errors import ModelpoolError
from modelpool.service.cli.tables import print_table
from modelpool.service.formats.terminal import printable

if TYPE_CHECKING:
    from modelpool.service.client import Client
    from modelpool.service.formats.schemas import Compared

DEFAULT_URL = "http://127.0.0.1:8000"
Name = Annotated[str, typer.Argument(metavar="NAME", help="The served model.")]
Version = Annotated[str, typer.Argument(metavar="VERSION")]
Url = Annotated[str, typer.Option(envvar="MODELPOOL_URL", help="The server.")]
Key = Annotated[str | None, typer.Option(envvar=["MODELPOOL_ADMIN_KEY", "MODELPOOL_API_KEY"], help="The server's key.")]
Share = Annotated[float, typer.Option(min=0, max=1, help="The share of requests, from 0 to 1. 0 ends the trial.")]
Force = Annotated[
    bool, typer.Option("--force", help="Go ahead although its changes would break the default's callers.")
]
From = Annotated[str | None, typer.Option("--from", metavar="VERSION", help="Fail unless this version is the default.")]


def _client(url: str, key: str | None) -> "Client":
    from modelpool.service.client import Client

    return Client(url, api_key=key, timeout=None, retry=False)


def push(
    name: Name,
    path: Annotated[Path, typer.Argument(metavar="PATH", exists=True, help="A model's file or folder.")],
    url: Url = DEFAULT_URL,
    admin_key: Key = None,
) -> None:
    """Upload a new version as a candidate, and print its number."""
    from rich.console import Console
    from rich.progress import Progress

    with _client(url, admin_key) as client, Progress(console=Console(stderr=True)) as bar:
        task = bar.add_task("Uploading", total=None)

        def show(sent: int, total: int) -> None:
            bar.update(task, completed=sent, total=total, description="Uploading" if sent < total else "Trying it out")

        pushed = client.push(name, path, progress=show)
    print(pushed.version)


def shadow(name: Name, version: Version, share: Share = 1, url: Url = DEFAULT_URL, admin_key: Key = None) -> None:
    """Run a share of requests on a version too, and compare its answers with the default's."""
    with _client(url, admin_key) as client:
        client.shadow(name, version, share=share)
    status(name, url=url, admin_key=admin_key)


def canary(
    name: Name, version: Version, share: Share, force: Force = False, url: Url = DEFAULT_URL, admin_key: Key = None
) -> None:
    """Let a version answer a share of requests."""
    with _client(url, admin_key) as client:
        client.canary(name, version, share=share, force=force)
    status(name, url=url, admin_key=admin_key)


def promote(name: Name, version: Version, force: Force = False, url: Url = DEFAULT_URL, admin_key: Key = None) -> None:
    """Make a candidate the default."""
    with _client(url, admin_key) as client:
        client.promote(name, version, force=force)
    status(name, url=url, admin_key=admin_key)


def rollback(name: Name, from_version: From = None, url: Url = DEFAULT_URL, admin_key: Key = None) -> None:
    """Withdraw the default version for good. The one before it answers."""
    with _client(url, admin_key) as client:
        client.rollback(name, from_version=from_version)
    status(name, url=url, admin_key=admin_key)


def discard(name: Name, version: Version, url: Url = DEFAULT_URL, admin_key: Key = None) -> None:
    """Delete a candidate."""
    with _client(url, admin_key) as client:
        client.discard(name, version)
    status(name, url=url, admin_key=admin_key)


def status(
    name: Name,
    max_differed: Annotated[
        float | None, typer.Option(min=0, max=1, help="Fail if over this share of requests differed or failed.")
    ] = None,
    min_compared: Annotated[int | None, typer.Option(min=0, help="Fail if fewer requests were compared.")] = None,
    url: Url = DEFAULT_URL,
    admin_key: Key = None,
) -> None:
    """Print the default version, the one on trial, and how they compare."""
    with _client(url, admin_key) as client:
        release = client.release(name)
    candidates = ", ".join(release.candidates) or "none"
    print(printable(f"{name}: version {release.default} is the default. Candidates: {candidates}."))
    if trial := release.trial:
        print(f"Version {trial.version} is a {trial.mode} on {trial.share * 100:g}% of requests.")
        if trial.state != "running":
            print(f"It gets none now, since its state is {trial.state}.")
        if trial.mode == "shadow":
            print_comparison(trial)
            print(f"{trial.skipped} requests were skipped, since the server was busy.")
        else:
            print(f"It answered {trial.answered} requests, and failed {trial.failed}. Its answers are not compared.")
            _print_last_failure(trial)
        print(f"The default failed {trial.default_failed} requests.")
        if trial.latency_ms:
            rows = [[side, *ms.values()] for side, ms in trial.latency_ms.items()]
            print_table("Latency", ["Version", "p50 ms", "p99 ms"], rows)
    compared, failed, differed = (trial.compared, trial.failed, trial.differed) if trial else (0, 0, 0)
    if compared < (least := min_compared if min_compared is not None else int(max_differed is not None)):
        raise ModelpoolError(
            f"only {compared} requests have been compared, and {least} are needed; wait for more traffic"
        )
    if max_differed is not None and differed + failed > max_differed * (compared + failed):
        raise ModelpoolError(
            f"{differed + failed} of {compared + failed} requests differed or failed, over {max_differed:g}"
        )


def _print_last_failure(result: "Compared") -> None:
    if result.error:
        print(printable(f"The last failure: {result.error}"))


def print_comparison(result: "Compared") -> None:
    print(f"{result.compared} requests were compared: {result.differed} differed. {result.failed} more failed.")
    _print_last_failure(result)
    rows = [
        [name, one.differed, *(None if value is None else f"{value:.6g}" for value in figures)]
        for name, one in result.outputs.items()
        for figures in [(one.largest_difference, one.mean_difference, one.labels_changed, one.least_cosine)]
    ]
    if rows:
        print_table("Outputs", ["Name", "Differed", "Largest", "Mean", "Labels changed", "Least cosine"], rows)
    if result.worst:
        print(printable(f"The requests that differed most: {', '.join(result.worst)}"))
