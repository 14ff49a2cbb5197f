"""Calls uv, and keeps credentials out of what it says."""

import configparser
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic

from platformdirs import user_config_path
from uv import find_uv_bin

from modelpool.runtime.core.errors import ClosedError, LoadError, TemporaryLoadError
from modelpool.runtime.sources.requirements import without_credentials

LONGEST_INSTALL = 1800
_SECONDS_BETWEEN_LOOKS, _LONGEST_REASON = 0.1, 1200
_MAY_PASS = re.compile("error sending request|Request failed after|No space left|timed out|\\(5\\d\\d ")
_NO_NEWS = re.compile(r" *[+~-] |Using .*(?:environment|interpreter)|Creating virtual|Activate with")


class Watcher:
    """Follows an install, from any thread."""

    is_wanted = True
    progress: str | None = None
    """None until there is something to install."""

    def __init__(self, report: Callable[[str], object] = lambda _: None) -> None:
        self._report = report

    def say(self, text: str) -> None:
        self.progress = text
        self._report(text)

    def check_wanted(self) -> None:
        if not self.is_wanted:
            raise ClosedError("the install was stopped")


def ask(*arguments: str | Path) -> str | None:
    """The answer to a question that installs nothing and uses no network, or None for no."""
    command = [find_uv_bin(), "--offline", "--no-cache", "--no-python-downloads", *arguments]
    with tempfile.TemporaryDirectory() as nowhere:
        answer = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, cwd=nowhere)
    return None if answer.returncode else answer.stdout.strip()


def run(arguments: Sequence[str | Path], folder: Path, lines: Sequence[str], watcher: Watcher) -> None:
    """`lines` are those of the requirements, whose variables' values are secret. Raises with uv's own reason."""
    variables = {"UV_CACHE_DIR": str(folder / "cache")} | os.environ | {"UV_NO_WRAP": "1"}
    if certificates := pip_setting("cert"):
        variables.setdefault("SSL_CERT_FILE", certificates)
    command = [find_uv_bin(), "--color=never", "--no-progress", "--no-python-downloads", *arguments]
    said: list[str] = []
    with (
        (log := folder / "log").open("w") as output,
        log.open(errors="replace") as news,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=folder, env=variables
        ) as uv,
    ):
        deadline, rest, status = monotonic() + LONGEST_INSTALL, "", None
        try:
            while status is None:
                with suppress(subprocess.TimeoutExpired):
                    status = uv.wait(_SECONDS_BETWEEN_LOOKS)
                *whole, rest = (rest + news.read()).split("\n")  # half a line might hold half a password
                for line in (_redacted(line, lines, folder) for line in whole if not _NO_NEWS.match(line)):
                    said.append(line)
                    if status is None and line[:1].isalpha():
                        watcher.say(line)
                watcher.check_wanted()
                if monotonic() > deadline:
                    raise TemporaryLoadError(f"it took over {LONGEST_INSTALL // 60} minutes")
        finally:
            uv.kill()
    if status:
        start = next((at for at, line in enumerate(said) if line.startswith(("error", "\N{MULTIPLICATION SIGN}"))), 0)
        reason = " ".join(said[start:]).removeprefix("error: ")
        raise (TemporaryLoadError if _MAY_PASS.search(reason) else LoadError)(reason[:_LONGEST_REASON])


def pip_setting(name: str) -> str | None:
    """uv doesn't read pip's settings, where a private index is often the only one that should be used."""
    files = [Path("/etc/pip.conf"), Path.home() / ".pip/pip.conf", user_config_path("pip") / "pip.conf"]
    settings = configparser.RawConfigParser()
    with suppress(configparser.Error):
        settings.read([*files, os.environ.get("PIP_CONFIG_FILE", "")], "utf-8-sig")
    written = settings.get("install", name, fallback=None) or settings.get("global", name, fallback=None)
    return os.environ.get(f"PIP_{name.upper().replace('-', '_')}") or written


def variables_in(lines: Sequence[str]) -> set[str]:
    return {*re.findall(r"\$\{(\w+)\}", "\n".join(lines))}


def _redacted(text: str, lines: Sequence[str], folder: Path) -> str:
    whole = "\n".join(lines)
    secrets = {os.environ.get(name, ""): f"${{{name}}}" for name in variables_in(lines)}
    secrets |= dict.fromkeys(re.findall(r"://[^\s/:]*:(\S{4,}?)@[^\s@]*(?:/|$|\s)", whole), "****")
    for secret in filter(None, sorted(secrets, key=len, reverse=True)):
        text = text.replace(secret, secrets[secret])
    text = re.sub(r"(://\S+?\?)[^\s`)]+", r"\1****", without_credentials(text))
    return " ".join(text.replace(f"{folder}/", "").split())
