"""Other people's programs, which the slower targets need."""

import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HAPROXY = """
defaults
    mode http
    retries 0
    timeout connect 10s
    timeout client 30s
    timeout server 30s
listen models
    bind 127.0.0.1:{}
    balance roundrobin
    option httpchk GET /readyz
    timeout check 10s
    default-server check inter 200ms fall 1 rise 1
    server a 127.0.0.1:{}
    server b 127.0.0.1:{}
"""


def need(program, package):
    return shutil.which(program) or pytest.fail(f"{program} is not on the PATH: install {package}", pytrace=False)


def call(*command, **options):
    """Its output. A failure shows what it printed."""
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert result.returncode == 0, (result.stdout + result.stderr)[-4000:]
    return result.stdout


@contextmanager
def background(*command, **options):
    with subprocess.Popen([*map(str, command)], **options) as process:
        try:
            yield process
        finally:
            process.kill()
