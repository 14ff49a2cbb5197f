"""Builds and runs the image: with Docker where an engine answers, and otherwise with buildah."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import psutil

from support.programs import ROOT, call, need

IMAGE = "localhost/modelpool:test"
# A new network namespace's loopback starts down.
WITH_LOOPBACK = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 1))
os.execv(sys.argv[1], sys.argv[1:])
"""


def builder(scratch):
    has_engine = shutil.which("docker") and not subprocess.run(["docker", "info"], capture_output=True).returncode
    return Docker() if has_engine else Buildah(scratch)


def options(user, env, mounts):
    given = [f"--env={name}={value}" for name, value in env.items()] + ([f"--user={user}"] if user else [])
    return given + [f"--volume={source}:{target}:ro" for target, source in mounts.items()]


class Docker:
    def build(self, *options, context=ROOT):
        """Returns the bytes that the image adds to its base."""
        call("docker", "build", *options, "--tag", IMAGE, context)
        base = (ROOT / "Dockerfile").read_text().split()[1].partition("=")[2]
        du = ("docker", "run", "--rm", "--user=0", "--entrypoint=du")
        sizes = [int(call(*du, image, "-sxb", "/").split()[0]) for image in (IMAGE, base)]
        return sizes[0] - sizes[1]

    @contextmanager
    def run(self, arguments, user, env, mounts, **streams):
        self._name = f"modelpool-{uuid.uuid4().hex}"
        command = ["docker", "run", "--rm", f"--name={self._name}", "--network=host", "--read-only"]
        with subprocess.Popen([*command, *options(user, env, mounts), IMAGE, *arguments], **streams) as process:
            try:
                yield process
            finally:
                subprocess.run(["docker", "kill", self._name], capture_output=True)

    def close(self):
        call("docker", "image", "rm", "--force", IMAGE)

    def is_healthy(self):
        check = json.loads(call("docker", "inspect", IMAGE))[0]["Config"]["Healthcheck"]["Test"][1:]
        return not subprocess.run(["docker", "exec", self._name, *check]).returncode

    def python(self, code):
        return call("docker", "exec", self._name, "python", "-c", code)

    def python_with_no_network(self, code):
        return call("docker", "run", "--rm", "--network=none", "--read-only", "--entrypoint=python", IMAGE, "-c", code)

    def terminate(self):
        call("docker", "kill", "--signal=TERM", self._name)


class Buildah:
    """It needs root. Its chroot has no namespaces, so read-only folders stand in for a read-only root."""

    def __init__(self, scratch):
        self._scratch = scratch
        self._command = [need("buildah", "buildah"), f"--root={scratch}/root", f"--runroot={scratch}/run"]
        self._base = self._make_base()

    def build(self, *options, context=ROOT):
        # Bytecode takes a quarter of a build's time, so only the plain image, whose size is checked, gets it.
        settings = ["[global]", f"compile = {not options and context == ROOT}"]
        mounts = [f"--volume={self._scratch}/pip.conf:/etc/pip.conf:ro"]
        if certificates := os.environ.get("PIP_CERT"):
            settings.append("cert = /run/ca.crt")
            mounts.append(f"--volume={certificates}:/run/ca.crt:ro")
        (self._scratch / "pip.conf").write_text("\n".join(settings))
        arguments = [f"--build-arg=BASE_IMAGE={self._base}", "--layers", *options, f"--tag={IMAGE}"]
        self._call("build", "--pull-never", "--format=docker", "--isolation=chroot", *mounts, *arguments, context)
        self._config = json.loads(self._call("inspect", "--type=image", IMAGE))["Docker"]["config"]
        return self._size(IMAGE) - self._size(self._base)

    @contextmanager
    def run(self, arguments, user, env, mounts, **streams):
        container = self._call("from", "--pull-never", IMAGE)
        empty = tempfile.mkdtemp(dir=self._scratch)
        given = options(user, env, {"/tmp": empty, "/var/tmp": empty} | mounts)
        self._inside = [*self._command, "run", "--isolation=chroot", *given, container, "--"]
        command = [*self._inside, *self._config["Entrypoint"], *(arguments or self._config["Cmd"])]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, **streams) as self._process:
            try:
                yield self._process
            finally:
                if self._process.poll() is None:
                    self._entry_point().kill()
        self._call("rm", container)

    def close(self):
        """Its storage stays mounted otherwise, and can't be deleted."""
        self._call("rm", "--all")
        subprocess.run(["umount", "--lazy", self._scratch / "root/overlay"], capture_output=True)

    def is_healthy(self):
        return not subprocess.run([*self._inside, *self._config["Healthcheck"]["Test"][1:]]).returncode

    def python(self, code):
        return call(*self._inside, "python", "-c", code)

    def python_with_no_network(self, code):
        run = *self._command, "run", "--isolation=chroot", self._call("from", "--pull-never", IMAGE)
        return call("unshare", "--net", sys.executable, "-c", WITH_LOOPBACK, *run, "--", "python", "-c", code)

    def terminate(self):
        self._entry_point().terminate()

    def _entry_point(self):
        descendants = psutil.Process(self._process.pid).children(recursive=True)
        return next(one for one in descendants if not one.cmdline()[0].startswith("buildah"))

    def _call(self, *arguments):
        return call(*self._command, *arguments).strip()

    def _size(self, image):
        container = self._call("from", "--pull-never", image)
        size = int(call("du", "-sxb", self._call("mount", container)).split()[0])
        self._call("rm", container)
        return size

    def _make_base(self):
        """Debian with Python stands in for the official image, so that no registry is needed."""
        archive = ROOT / "build" / "base.tar"
        if not archive.exists():
            archive.parent.mkdir(exist_ok=True)
            packages = "--include=python3,python3-venv,python-is-python3,ca-certificates"
            sources = [path for path in [Path("/etc/apt/sources.list.d/debian.sources")] if path.exists()]
            partial = self._scratch / "base.tar"
            call(need("mmdebstrap", "mmdebstrap"), "--variant=apt", packages, "bookworm", partial, *sources)
            shutil.move(partial, archive)
        container = self._call("from", "scratch")
        self._call("add", container, archive, "/")
        self._call("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
        self._call("commit", "--rm", container, "localhost/base:test")
        return "localhost/base:test"
