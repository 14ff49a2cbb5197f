"""A real `modelpool serve` process on loopback."""

import http.client
import io
import json
import os
import random
import re
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families

COMMAND = [os.environ.get("SERVER_PYTHON", sys.executable), "-m", "modelpool.service"]
ADMIN = re.compile(
    r"/models/[^/]+/(versions.*|rollback|candidates/.*)|.*/(load|unload|train|candidates|promote)|/jobs.*"
)
# httpx would read its whole bundle of certificates for each client.
_NO_AUTHORITIES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

# Below the ports that connections take for themselves, and none twice, or one could be taken before it is used.
_PORTS = iter(random.SystemRandom().sample(range(12_000, 32_000), 20_000))


def free_port():
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def eventually(check, seconds=30):
    """The first true result of `check`."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if result := check():
                return result
        time.sleep(0.02)
    raise AssertionError(f"still not true after {seconds} seconds")


def run_cli(*arguments, env=None):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, env=os.environ | (env or {}))


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def npz(**arrays):
    stream = io.BytesIO()
    np.savez_compressed(stream, **arrays)
    return stream.getvalue()


class Server(httpx.Client):
    def __init__(self, process, log, port, scheme="http", host="127.0.0.1", **options):
        self.process, self._log, self.port = process, log, port
        self.url = str(httpx.URL(scheme=scheme, host=host, port=port))
        # httpx may close a spare or an old connection just as another thread takes it.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=None)
        options.setdefault("verify", _NO_AUTHORITIES)
        super().__init__(base_url=self.url, timeout=60, trust_env=False, limits=limits, auth=self._as_admin, **options)

    def _as_admin(self, request):
        if ADMIN.fullmatch(request.url.path) and "authorization" not in request.headers:
            request.headers.update(self.admin)
        return request

    @property
    def key_file(self):
        return Path(os.environ.get("XDG_STATE_HOME", Path.home() / ".local/state"), f"modelpool/admin-key-{self.port}")

    @property
    def admin(self):
        """The header with the key that the server made, if it made one."""
        return {"authorization": f"Bearer {self.key_file.read_text()}"} if self.key_file.exists() else {}

    @property
    def log(self):
        return self._log.read_text()

    @property
    def grpc(self):
        return "127.0.0.1:" + re.search(r"gRPC is served on port (\d+)", self.log)[1]

    def predict(self, model, inputs, **options):
        return self.post("/predict", json={"model": model, "inputs": inputs, **options})

    def outputs(self, model, inputs, **options):
        reply = self.predict(model, inputs, **options)
        assert reply.status_code == 200, reply.text
        return reply.json()["outputs"]

    def meta(self, model):
        return self.get(f"/models/{model}/meta").raise_for_status().json()

    def states(self, model):
        return {row["version"]: row["state"] for row in self.get("/models").json()["models"] if row["name"] == model}

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    @contextmanager
    def sending(self, path, body, length=None):
        """A connection that has sent a request, or the start of one, and that hangs up at the end."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection:
            connection.request("POST", path, body, {"content-length": str(length or len(body))})
            yield connection

    def at_once(self, model, requests, options=None):
        """The outputs, or the errors, for inputs that the server finds waiting all together."""
        key = {name: value for name, value in self.headers.items() if name == "authorization"}
        with ExitStack() as stack:
            connections = [stack.enter_context(self.sending("/nothing", b"{}")) for _ in requests]
            for connection in connections:
                connection.getresponse().read()
            self.process.send_signal(signal.SIGSTOP)
            for connection, inputs, own in zip(connections, requests, options or [{}] * len(requests), strict=True):
                body = json.dumps({"inputs": inputs, **own}, default=np.ndarray.tolist).encode()
                connection.request("POST", f"/models/{model}/predict", body, key)
            self.process.send_signal(signal.SIGCONT)
            replies = [json.load(connection.getresponse()) for connection in connections]
        return [reply.get("outputs", reply) for reply in replies]

    def hanging(self, model):
        """A request that keeps `models.slow` running for as long as its caller stays."""
        return self.sending(f"/models/{model}/predict", b'{"inputs": [1000000000000]}')

    def workers(self):
        """They are the children of its fork servers."""
        with suppress(psutil.NoSuchProcess):
            return [one for parent in psutil.Process(self.process.pid).children() for one in parent.children()]
        return self.workers() if self.process.poll() is None else []

    def has_started(self):
        assert self.process.poll() is None, self.log
        return "modelpool is serving at" in self.log and self.get("/healthz").is_success


@contextmanager
def serving(*arguments, env=None, command=COMMAND, port=None, wait=True, **client_options):
    port = port or free_port()
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        line = [*command, "serve", "--port", str(port), *map(str, arguments)]
        process = subprocess.Popen(line, stdout=output, stderr=output, cwd=folder, env=os.environ | (env or {}))
        try:
            with Server(process, log, port, **client_options) as server:
                if wait:
                    eventually(server.has_started, max(wait, 180))
                yield server
        finally:
            process.kill()
            process.wait()


def assert_error(reply, status, *fragments):
    assert reply.status_code == status, reply.text
    assert set(reply.json()) == {"error", "code"}
    for fragment in fragments:
        assert fragment in reply.json()["error"]
