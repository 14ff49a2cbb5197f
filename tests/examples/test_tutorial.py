"""Runs the tutorial's commands, and looks for what it says that they print."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from support.server import free_port, serving
from support.tutorial import blocks


def test_the_tutorial(tmp_path):
    port, printed, checked = free_port(), "", 0
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    env |= {"MODELPOOL_URL": f"http://127.0.0.1:{port}"}
    with ExitStack() as stack:
        for language, text in blocks():
            if language == "python":
                (tmp_path / "train.py").write_text(text)
            elif language != "sh":
                pattern = ".*".join(map(re.escape, text.strip().split("...")))
                assert re.search(pattern, printed, re.DOTALL), printed
                checked += 1
            elif serve := re.fullmatch(r"modelpool serve (\w+)(.*)\n", text):
                arguments = tmp_path / serve[1], *shlex.split(serve[2])
                stack.enter_context(serving(*arguments, port=port))
            elif not text.startswith(("pip ", "docker ")):  # tests/deploy/test_image.py runs the container's
                script = text.replace("localhost:8000", f"127.0.0.1:{port}")
                printed = subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, env=env, text=True)
    assert checked == 6
