"""Tiny packages, and an index on loopback that serves them."""

import base64
import hashlib
import threading
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


def wheel(folder, name, version, code=""):
    """Returns its path. Its one module has `VERSION`."""
    info = f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": f"VERSION = {version!r}\n{code}",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nProvides-Extra: more\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in (*files, f"{info}/RECORD"))
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        for file, text in files.items():
            archive.writestr(file, text)
    return path


def hash_of(path):
    return f"--hash=sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}"


@contextmanager
def index(folder, password):
    """It has a folder of wheels for each package. It holds back wheels while its `is_open` is not set."""

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            if self.headers["authorization"] != f"Basic {base64.b64encode(f'me:{password}'.encode()).decode()}":
                return self.send_error(404)
            if self.path.endswith(".whl"):
                server.asked.set()
                server.is_open.wait()
            return super().send_head()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        server.is_open, server.asked = threading.Event(), threading.Event()
        server.is_open.set()
        server.url = f"http://me:{password}@127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.is_open.set()
        server.shutdown()
