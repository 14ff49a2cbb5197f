"""Replicas on one bucket, in a real S3 server on loopback."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
from obstore.store import S3Store

from modelpool.service import Client
from support import models
from support.programs import HAPROXY, background, need
from support.server import eventually, free_port, run_cli, serving
from support.traffic import traffic

KEY, SECRET = "AKIDFORTESTS", "not-a-real-secret"


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """The variables that reach the server, and a client."""
    port, folder = free_port(), tmp_path_factory.mktemp("s3")
    env = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_REGION": "us-east-1"}
    ports = [f"-{part}.port{kind}={free_port()}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
    ports += [f"-s3.port={port}", f"-s3.port.grpc={free_port()}", "-s3.port.iceberg=0"]
    options = (
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=64",
        "-volume.max=50",
    )
    command = need("weed", "seaweedfs"), "server", "-s3", f"-dir={folder}", *options, *ports
    with background(*command, env=env, cwd=folder, stderr=subprocess.DEVNULL):
        env["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{port}"
        signed = (
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "--user",
            f"{KEY}:{SECRET}",
            "-H",
            "x-amz-content-sha256: UNSIGNED-PAYLOAD",
        )
        eventually(
            lambda: (
                not subprocess.call(
                    ["curl", "-sf", "--noproxy", "*", "-XPUT", *signed, f"{env['AWS_ENDPOINT_URL']}/bucket"]
                )
            ),
            90,
        )
        options = {
            "endpoint": env["AWS_ENDPOINT_URL"],
            "access_key_id": KEY,
            "secret_access_key": SECRET,
            "region": "us-east-1",
        }
        yield env, S3Store("bucket", client_options={"allow_http": True}, **options)


def version_of(server):
    return server.predict("m", [[1, 1]]).json().get("version")


def test_two_replicas_follow_a_release_and_fail_no_request(s3, tmp_path):
    env, store = s3
    store.put("team/m/1/model.onnx", models.scale(1).SerializeToString())
    store.put("team/m/model.toml", b"# mine\n")
    front, ports = free_port(), [free_port(), free_port()]
    (tmp_path / "haproxy.cfg").write_text(HAPROXY.format(front, *ports))
    with ExitStack() as stack:

        def start(port):
            return stack.enter_context(
                serving("s3://bucket/team", "--shutdown-grace", 2, "--poll-interval", 0.3, port=port, env=env)
            )

        def ask(key=""):
            reply = (
                proxy.post("/predict", json={"inputs": [[1, 1]]}, headers={"x-routing-key": key})
                .raise_for_status()
                .json()
            )
            assert reply["outputs"]["y"][0][0] == int(reply["version"])
            return reply["version"]

        def agree(default, mode):
            def states():
                releases = (replica.get("/models/m/release").json() for replica in replicas)
                return {(one["default"], one["trial"] and one["trial"]["mode"]) for one in releases}

            eventually(lambda: states() == {(default, mode)})

        replicas = [start(port) for port in ports]
        stack.enter_context(background(need("haproxy", "haproxy"), "-f", tmp_path / "haproxy.cfg"))
        proxy = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{front}", timeout=30, trust_env=False))
        first, second = (stack.enter_context(Client(replica.url)) for replica in replicas)
        eventually(lambda: proxy.get("/readyz").is_success)
        with traffic(ask, 2):
            assert first.push("m", models.save(models.scale(2), tmp_path / "new.onnx")).version == "2"
            second.shadow("m", 2)
            agree("1", "shadow")
            eventually(lambda: first.release("m").trial.differed and second.release("m").trial.differed)
            first.canary("m", 2, share=0.1)
            agree("1", "canary")
            sides = [ask(f"user {number}") for number in range(400)]
            assert (25 < sides.count("2") < 55, sides) == (True, [ask(f"user {number}") for number in range(400)])
            second.promote("m", 2)
            agree("2", None)
            first.rollback("m")
            agree("1", None)
            for at, replica in enumerate(replicas):
                replica.process.terminate()
                assert replica.process.wait(30) == 0
                replicas[at] = start(replica.port)
                eventually(lambda: replicas[at].metric("modelpool_requests_total") > 10)  # noqa: B023
            agree("1", None)
        with ThreadPoolExecutor() as threads:
            pushed = threads.map(lambda client: client.push("m", tmp_path / "new.onnx").version, (first, second))
            assert sorted(pushed) == ["3", "4"]
    assert bytes(store.get("team/m/model.toml").bytes()) == b"# mine\n"
    assert store.head("team/m/withdrawn/2/model.onnx")


def test_a_half_uploaded_version_and_an_outage_leave_the_last_good_one(s3):
    env, store = s3
    with ThreadPoolExecutor(8) as threads:  # a listing's page has 1,000
        list(threads.map(lambda number: store.put(f"many/a/.incomplete/{number}", b""), range(1010)))
    store.put("many/m/1/model.onnx", models.scale(1).SerializeToString())
    with serving("s3://bucket/many", "--poll-interval", 0.1, env=env) as server:
        store.put("many/m/3/.incomplete", b"")
        store.put("many/m/3/model.onnx", models.scale(3).SerializeToString())
        store.put("many/m/2/model.onnx", models.scale(2).SerializeToString()[:30])
        eventually(lambda: server.states("m") == {"1": "ready", "2": "failed"})
        store.delete("many/m/3/.incomplete")
        eventually(lambda: version_of(server) == "3")
    with serving("s3://bucket/many", env=env | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"}) as server:
        assert (version_of(server), "serving the copy in the cache" in server.log) == ("3", True)


def test_credentials_reach_no_message(s3):
    done = run_cli("serve", "s3://bucket/other", env=s3[0] | {"AWS_SECRET_ACCESS_KEY": "wrong-secret"})
    assert (done.returncode, "s3://bucket/other can't be used" in done.stderr) == (1, True)
    assert KEY not in done.stderr
    assert "secret" not in done.stderr + run_cli("serve", "s3://key:secret@bucket/other", env=s3[0]).stderr
