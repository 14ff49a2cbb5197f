"""Replicas on one bucket, in a real S3 server on loopback."""

import random
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from itertools import count

import httpx
import pytest
from obstore.store import S3Store

from modelpool.runtime import ModelpoolError
from modelpool.runtime.sources import buckets
from modelpool.service import Client
from support import models, reading_handler
from support.programs import HAPROXY, background, need
from support.server import eventually, free_port, run_cli, serving
from support.traffic import traffic

KEY, SECRET = "AKIDFORTESTS", "not-a-real-secret"


def put_by_curl(env, path):
    """For what obstore can't make: a bucket, and a key that ends in a slash."""
    signed = "--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{KEY}:{SECRET}"
    headers = "-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "-H", "content-length: 0"
    url = f"{env['AWS_ENDPOINT_URL']}/{path}"
    return not subprocess.call(["curl", "-sf", "--noproxy", "*", "-XPUT", *signed, *headers, url])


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
        eventually(lambda: put_by_curl(env, "bucket"), 90)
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


def test_a_handler_keeps_its_files_through_each_release_on_every_replica(s3):
    env, store = s3
    for name, text in reading_handler.FILES.items():
        store.put(f"code/reads/{name}", text.encode())
    arguments = "s3://bucket/code", "--trust-models", "--poll-interval", 0.2
    with serving(*arguments, env=env) as one, serving(*arguments, env=env) as other, Client(one.url) as client:
        reading_handler.release_under_traffic(client, one, other)


class Watched:
    """The real store, which calls `before` with each operation's name and key."""

    def __init__(self, store):
        self.store, self.before = store, lambda *_: None

    def __getattr__(self, name):
        def call(key, *arguments, **options):
            self.before(name, key)
            return getattr(self.store, name)(key, *arguments, **options)

        return call


@pytest.fixture
def replica(s3, tmp_path, monkeypatch):
    """Makes a server's view of a prefix that has versions 1 and 2 of `m`, the second as a candidate."""
    for name, value in s3[0].items():
        monkeypatch.setenv(name, value)
    for key in ("1/model.onnx", "candidates/2/model.onnx", "candidates/2/weights", "candidates/2/empty"):
        s3[1].put(f"{tmp_path.name}/m/{key}", b"" if key.endswith("empty") else key.encode())

    def make():
        bucket = buckets.Bucket(f"s3://bucket/{tmp_path.name}", tmp_path / "cache")
        bucket._store = Watched(bucket._store)
        return bucket

    return make


def keys_in(bucket):
    return {one["path"] for page in bucket._store.store.list() for one in page if ".numbers" not in one["path"]}


def promote(bucket):
    bucket.move(bucket.folder / "m/candidates/2", bucket.folder / "m/2")


PROMOTED = {"m/1/model.onnx", *(f"m/2/{name}" for name in ("model.onnx", "weights", "empty", ".whole"))}


class WithFolderMarkers(Watched):
    """The library lists a marker without its slash. SeaweedFS answers for that key, and S3 itself does not."""

    def list(self, prefix=None, **options):
        found = [one for page in self.store.list(prefix, **options) for one in page]
        paths = ("", "m", "m/1", "m/candidates", "m/candidates/2", "m/candidates/2/nothing", "new")
        marker = {"size": 0, "e_tag": "0", "last_modified": datetime.now(UTC)}
        return [found, [marker | {"path": path} for path in paths if path.startswith(prefix or "")]]


def test_a_folder_that_was_made_empty_and_filled_later_is_served(s3):
    env, store = s3
    assert all(put_by_curl(env, f"bucket/made/{key}") for key in ("", "early/", "m/", "m/1/"))
    store.put("made/early/1/model.onnx", content := models.scale(1).SerializeToString())
    with serving("s3://bucket/made", "--poll-interval", 0.1, env=env) as server:
        assert server.outputs("early", [[1, 2]])["y"] == [[1, 2]]
        store.put("made/m/1/model.onnx", content)
        eventually(lambda: version_of(server) == "1")
        assert "can't be used" not in server.log


@pytest.mark.parametrize("server", ["SeaweedFS", "S3"])
def test_folder_markers_stop_neither_a_sync_nor_a_move(s3, replica, caplog, tmp_path, server):
    bucket = replica()
    if server == "S3":
        bucket._store = WithFolderMarkers(bucket._store.store)
    else:
        assert all(
            put_by_curl(s3[0], f"bucket/{tmp_path.name}/m/{key}") for key in ("", "candidates/2/", "candidates/2/no/")
        )
    bucket.refresh()
    bucket.refresh()
    assert "can't be used" not in caplog.text
    promote(bucket)
    bucket.refresh()
    assert {str(one.relative_to(bucket.folder)) for one in bucket.folder.glob("m/[12]/*")} >= PROMOTED
    assert not (bucket.folder / "m/candidates/2/model.onnx").exists()


def test_a_move_that_loses_the_bucket_at_any_step_leaves_no_marker(replica):
    bucket = replica()
    before, steps = keys_in(bucket), iter(())

    def fail(*_):
        if next(steps, None) is None:
            raise ConnectionRefusedError

    for most in range(100):
        steps, bucket._store.before = iter(range(most)), fail
        with suppress(ModelpoolError):
            promote(bucket)
        bucket._store.before = lambda *_: None
        bucket.refresh()
        if (now := keys_in(bucket)) != before:
            break
    assert (most > 3, now - before) == (True, PROMOTED - before)


def test_a_killed_servers_marker_is_cleared_in_time_and_another_tools_stays(replica, monkeypatch):
    dying, other = replica(), replica()
    other._store.put("m/5/.incomplete", b"")
    before = keys_in(other)

    def die(*_):
        if "m/2/model.onnx" in keys_in(other):
            raise ConnectionRefusedError

    dying._store.before = die
    with pytest.raises(ModelpoolError):
        promote(dying)
    other.refresh()
    assert "m/2/.incomplete" in keys_in(other)
    monkeypatch.setattr(buckets, "SECONDS_UNTIL_ABANDONED", -60, raising=False)
    other.refresh()
    assert keys_in(other) == before


@pytest.mark.parametrize("step", range(14))
def test_a_move_that_another_replica_overtakes_at_any_step_loses_nothing(replica, step):
    slow, quick, steps = replica(), replica(), count()

    def overtake(*_):
        if next(steps) == step:
            with suppress(ModelpoolError):
                promote(quick)

    slow._store.before = overtake
    with suppress(ModelpoolError):
        promote(slow)
    slow.refresh()
    assert keys_in(slow) == PROMOTED


def test_replicas_keep_each_others_settings_lines(replica):
    one, other = replica(), replica()

    def write_first(operation, _):
        if operation == "put":
            one._store.before = lambda *_: None
            other.set_line(other.folder / "m/model.toml", key, {"version": 3})

    for key in ("tuned", "other"):  # noqa: B007 - before the file exists, and after
        one._store.before = write_first
        one.set_line(one.folder / "m/model.toml", "trial", {"version": 2})
    written = {"trial": {"version": 2}, "tuned": {"version": 3}, "other": {"version": 3}}
    assert tomllib.loads(bytes(one._store.get("m/model.toml").bytes()).decode()) == written
    other.set_line(other.folder / "m/model.toml", "trial", None, 9)
    assert tomllib.loads(bytes(one._store.get("m/model.toml").bytes()).decode()) == written


def test_an_object_too_large_for_one_copy_is_moved(replica, monkeypatch):
    """S3 copies at most 5 GiB at once. Here the limit is 1 MB."""
    monkeypatch.setattr(buckets, "_LARGEST_COPY", 10**6, raising=False)
    (bucket := replica())._store.put("m/candidates/2/weights", weights := random.Random(0).randbytes(12 * 10**6))

    def refuse(operation, key):
        if operation == "copy" and bucket._store.store.head(key)["size"] > 10**6:
            raise OSError("<Code>InvalidRequest</Code>")

    bucket._store.before = refuse
    promote(bucket)
    assert (keys_in(bucket), bytes(bucket._store.get("m/2/weights").bytes()) == weights) == (PROMOTED, True)


def test_a_first_push_brings_its_settings_only_with_its_files_and_no_number_comes_twice(replica, tmp_path):
    one, other = replica(), replica()
    models.save(models.scale(1), (draft := tmp_path / "draft") / "model.onnx").with_suffix(".toml").write_text("")
    before = keys_in(one)

    def fail(operation, key):
        if operation == "put" and key.endswith(".onnx"):
            raise ConnectionRefusedError

    one._store.before = fail
    with pytest.raises(ModelpoolError):
        one.add(draft, one.folder / "new", as_candidate=False)
    assert keys_in(one) == before
    assert other.add(draft, other.folder / "new", as_candidate=False) == 2
    assert keys_in(one) - before == {"new/model.toml", "new/2/model.onnx", "new/2/.whole"}
    (draft / "model.toml").unlink()
    other.delete(other.folder / f"new/candidates/{other.add(draft, other.folder / 'new', as_candidate=True)}")
    assert (third := replica()).add(draft, third.folder / "new", as_candidate=True) == 4
