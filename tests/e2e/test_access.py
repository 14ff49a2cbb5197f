import json
import os
import pty
import re
import ssl
import subprocess

import httpx
import pytest
import trustme
from fastapi import FastAPI, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.testclient import TestClient

from modelpool.service import Client, create_app
from modelpool.service.errors import UnauthorizedError
from support.server import ADMIN, COMMAND, assert_error, eventually, free_port, run_cli, serving

OPEN = {"/healthz", "/health", "/version", "/readyz", "/ping", "/v2/health/live", "/v2/health/ready"}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "api"
    keys.write_bytes(b"\xef\xbb\xbfold-secret\r\n\r\nnew-secret\r\n")
    flags = (
        "--api-key-file",
        keys,
        "--allow-origin",
        "https://App.example.com/",
        "--access-log",
        "--log-format",
        "json",
    )
    with serving(*flags, env={"MODELPOOL_ADMIN_KEY": "admin-secret"}) as server:
        yield server


def test_every_route_needs_its_key(guarded):
    paths = guarded.get("/openapi.json").json()["paths"]
    assert paths.keys() > OPEN
    for template, methods in paths.items():
        path = re.sub(r"\{\w+\}", "nothing", template)
        for method in methods:
            keys = ({}, bearer("wrong"), bearer("old-secret"), bearer("new-secret"), bearer("admin-secret"))
            statuses = [guarded.request(method, path, headers=key).status_code for key in keys]
            refusals = [status for status in statuses if status in (401, 403)]
            expected = [] if template in OPEN else [401, 401, 403, 403] if ADMIN.fullmatch(template) else [401, 401]
            assert refusals == statuses[: len(expected)] == expected, (method, template)
    assert "secret" not in guarded.log


def test_a_mounted_app_with_no_admin_key_has_its_admin_routes_closed():
    with TestClient(create_app(), "http://127.0.0.1") as client:
        assert_error(client.post("/models/digits/unload"), 403, "MODELPOOL_ADMIN_KEY")


@pytest.mark.slow
def test_a_server_with_no_admin_key_makes_one_that_only_its_user_can_read(monkeypatch):
    with serving("--api-key", "api", "--access-log", "--shutdown-grace", 0) as server:
        key = run_cli("key", "--url", server.url).stdout.strip()
        assert (server.key_file.read_text(), server.key_file.stat().st_mode & 0o777) == (key, 0o600)
        assert_error(server.post("/models/digits/unload", auth=None), 401)
        assert_error(server.post("/models/digits/unload", headers=bearer("api")), 403, "modelpool key")
        assert server.post("/models/digits/unload", headers=bearer(key)).is_success
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")  # which must never see the key
        monkeypatch.setenv("no_proxy", "")
        for given in (None, "api"):
            with Client(server.url, api_key=given) as client:
                assert client.load("digits")[0].state == "ready"
        with Client(server.url, api_key="wrong") as client, pytest.raises(UnauthorizedError):
            client.models()
        assert "version 1 is the default" in run_cli("status", "digits", "--url", server.url).stdout
        assert "no admin key was made" in run_cli("key", "--url", f"http://models.example:{server.port}").stderr
        server.process.terminate()
        assert (server.process.wait(30), server.key_file.exists(), key in server.log) == (0, False, False)


def test_on_a_terminal_the_consoles_link_has_the_key():
    ours, theirs = pty.openpty()
    with subprocess.Popen([*COMMAND, "serve", "--port", "0"], stdout=theirs) as process, os.fdopen(ours) as terminal:
        os.close(theirs)
        try:
            url, key = re.search(r"(http://\S+)/#key=(\S+)", terminal.readline()).groups()
            assert httpx.get(f"{url}/jobs", trust_env=False).status_code == 401
            assert httpx.get(f"{url}/jobs", headers=bearer(key), trust_env=False).is_success
        finally:
            process.kill()


def test_an_empty_key_is_not_no_key(tmp_path):
    (tmp_path / "key").write_text("\n")
    for flags in (["--api-key", ""], ["--api-key-file", tmp_path / "key"]):
        assert "is empty" in run_cli("serve", "--port", 0, *flags).stderr


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://other.example"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site", "sec-fetch-mode": "no-cors"},
        {"host": "rebound.example", "origin": "http://rebound.example"},
    ],
)
def test_other_origins_are_refused(server, headers):
    for method, path in (("POST", "/shrink"), ("POST", "/predict"), ("GET", "/models")):
        reply = server.request(method, path, headers={"user-agent": "Mozilla/5.0", **headers})
        assert_error(reply, 403, "--allow-origin")
        assert "access-control-allow-origin" not in reply.headers
    assert server.post("/shrink", headers={"origin": server.url}).is_success


def test_an_allowed_origin(guarded):
    origin = {"origin": "https://app.example.com"}
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    assert (
        guarded.options("/predict", headers=origin | asking).headers["access-control-allow-headers"] == "authorization"
    )
    for key in ({}, bearer("new-secret")):
        assert guarded.get("/models", headers=origin | key).headers["access-control-allow-origin"] == origin["origin"]


def test_json_logs_carry_the_request_id(guarded):
    assert guarded.get("/no%0Aroute", headers={"x-request-id": "abc-1"}).headers["x-request-id"] == "abc-1"
    assert guarded.get("/healthz", headers={"x-request-id": 'a "b"'}).headers["x-request-id"] != 'a "b"'
    eventually(lambda: "abc-1" in guarded.log)
    (line,) = (line for line in map(json.loads, guarded.log.splitlines()) if line.get("request_id") == "abc-1")
    assert (line["path"], line["status"]) == ("/no\nroute", 401)


def test_https(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    flags = ("--ssl-certfile", tmp_path / "cert.pem", "--ssl-keyfile", tmp_path / "key.pem")
    with serving(*flags, scheme="https", verify=context) as server:
        assert len(server.outputs("digits", [[0] * 64] * 5000)["label"]) == 5000
    assert "PEM certificate and its key" in run_cli("serve", "--port", 0, *flags[:2]).stderr


def test_the_command_sends_its_key(guarded, tmp_path):
    (tmp_path / "body.json").write_bytes(guarded.get("/models/digits/example", headers=bearer("new-secret")).content)
    command = ("predict", "digits", tmp_path / "body.json", "--url", guarded.url, "--trace")
    assert "API key is missing" in run_cli(*command).stderr
    assert "By type" in run_cli(*command, "--api-key", "new-secret").stdout


def test_a_users_middleware_guards_inference_too():
    app, body = create_app(), {"inputs": [[0] * 64]}

    @app.middleware("http")
    async def guard(request, call_next):
        return await call_next(request) if "x-user" in request.headers else Response(status_code=401)

    with TestClient(app) as client:
        eventually(lambda: client.get("/readyz", headers={"x-user": "a"}).is_success)
        for path in ("/predict", "/invocations", "/v1/models/digits:predict", "/v2/models/digits/infer"):
            assert client.post(path, json=body).status_code == 401
        assert client.post("/predict", json=body, headers={"x-user": "a"}).is_success
        assert_error(client.post("/predict", json={}, headers={"x-user": "a"}), 400, "inputs")


@pytest.mark.parametrize("place", ["app", "host", "around"])
def test_cors_middleware_on_a_mounted_app(place):
    host, app, origin = FastAPI(), create_app(), "https://app.example.com"
    allowed = {"allow_origins": [origin], "allow_methods": ["POST"]}
    if place == "around":
        app = CORSMiddleware(app, **allowed)
    else:
        (host if place == "host" else app).add_middleware(CORSMiddleware, **allowed)
    host.mount("/ml", app)
    with TestClient(host) as client:
        asking = client.options("/ml/predict", headers={"origin": origin, "access-control-request-method": "POST"})
        reply = client.post("/ml/predict", json={"inputs": [[0] * 64]}, headers={"origin": origin})
        for one in (asking, reply):
            assert (one.status_code, one.headers.get_list("access-control-allow-origin")) == (200, [origin])
        assert_error(client.post("/ml/predict", headers={"origin": "https://other.example"}), 403)
