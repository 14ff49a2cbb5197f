"""Requirements files and installs, through running servers."""

import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support import models
from support.server import assert_error, eventually, run_cli, serving
from support.wheels import hash_of, wheel

HANDLER = "import rates\n\ndef predict(x: list[float]) -> dict:\n    return {'rates': rates.VERSION}\n"


def save(folder, requirements, handler=HANDLER):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "requirements.txt").write_bytes(requirements.encode() if isinstance(requirements, str) else requirements)
    (folder / "handler.py").write_text(handler)
    return folder


def needing(index, version):
    return f"--extra-index-url {index.url}\nrates=={version}\n"


def rates(server, name):
    return server.outputs(name, {"x": [1]})["rates"]


def row(server, name, version):
    rows = server.get("/models").json()["models"]
    return next((one for one in rows if (one["name"], one["version"]) == (name, version)), {})


@pytest.fixture
def serve(tmp_path):
    def serve(*flags, **options):
        flags = "--trust-models", "--poll-interval", 0.1, "--cache-dir", tmp_path / "cache", *flags
        return serving(tmp_path / "models", *flags, **options)

    return serve


def environments(tmp_path):
    return sorted(path.name for path in (tmp_path / "cache/environments").iterdir())


def test_files_as_people_write_them_share_one_environment(serve, tmp_path, private_index):
    home, digest = tmp_path / "models", hash_of(next(tmp_path.glob("index/rates/*1.0*")))
    option, line = f"--extra-index-url {private_index.url}", f"rates[more]==1.0 {digest}"
    save(home / "plain", f"{option}\n{line}")
    text = "# für alle\r\n\r\n-r more/base list.txt  # shared\r\n"
    save(home / "marked", b"\xef\xbb\xbf" + text.encode())
    (home / "marked/more").mkdir()
    wrapped = line.replace(" ", " \\\r\n    ")
    (home / "marked/more/base list.txt").write_text(f"{option}\r\n{wrapped}\r\n    # via us\r\n", "utf-16", newline="")
    models.save(models.scale(2), home / "lone.onnx")
    (home / "lone.handler.py").write_text(HANDLER.replace("predict(x: list[float])", "after(y)"))
    (home / "Lone.Requirements.txt").write_text(f"{line}\n{option}\n")
    with serve() as server:
        assert [rates(server, "plain"), rates(server, "marked")] == ["1.0", "1.0"]
        assert server.outputs("lone", [[1, 2]]) == {"rates": "1.0"}
        assert len(environments(tmp_path)) == 1
        assert server.meta("plain")["environment"]["packages"]["rates"] == "1.0"
        assert "hunter2" not in server.log + json.dumps(server.meta("plain"))


def test_nothing_is_installed_without_need_or_consent(serve, tmp_path, private_index):
    save(
        tmp_path / "models/met", "numpy>=1.24\nsomething; python_version < '3'", "def predict(x: int): return {'x': x}"
    )
    with serve() as server:
        assert (server.outputs("met", 4), server.meta("met")["environment"]) == ({"x": 4}, None)
    done = run_cli("install", save(tmp_path / "unmet", needing(private_index, "1.0")))
    assert "--trust-models" in done.stderr
    assert not (tmp_path / "cache/environments").exists()
    assert not private_index.asked.is_set()


def test_a_failed_or_slow_install_harms_only_its_version(serve, tmp_path, private_index):
    home = tmp_path / "models/priced"
    save(home / "1", "./rates-0.5-py3-none-any.whl"), wheel(home / "1", "rates", "0.5")
    with serve(env={"TOKEN": "hunter2secret"}) as server:
        save(home / "2", needing(private_index, "9.9"))
        assert "rates==9.9" in eventually(lambda: row(server, "priced", "2").get("error"))
        save(
            home / "3", f"rates @ {private_index.url.replace('hunter2secret', '${TOKEN}')}none/rates-3-py3-none-any.whl"
        )
        assert "404" in eventually(lambda: row(server, "priced", "3").get("error"))
        private_index.is_open.clear()
        save(home / "4", needing(private_index, "2.0"))
        eventually(lambda: row(server, "priced", "4").get("progress"))
        models.save(models.scale(2), tmp_path / "models/other.onnx")
        eventually(lambda: server.predict("other", [[1, 2]]).is_success)
        assert rates(server, "priced") == "0.5"
        save(home / "5", "", "def predict(x: list[float]): return {'rates': 'none'}")
        eventually(lambda: rates(server, "priced") == "none")
        assert "hunter2" not in server.log + server.get("/models").text
        eventually(lambda: len(environments(tmp_path)) == 1)


def test_a_kill_leaves_nothing_whole_and_two_servers_share_a_cache(serve, tmp_path, private_index):
    save(tmp_path / "models/priced", needing(private_index, "2.0"))
    models.save(models.scale(2), tmp_path / "models/other.onnx")
    private_index.is_open.clear()
    with serve() as server:
        assert server.get("/readyz").is_success
        assert private_index.asked.wait(60)
        assert_error(server.predict("priced", {"x": [1]}, timeout=0.1), 504, "installing")
        for process in (server.process, *psutil.Process(server.process.pid).children()):
            process.kill()
    assert [name[:8] for name in environments(tmp_path)] == ["partial-"]
    with serve() as first, serve() as second, ThreadPoolExecutor(2) as threads:
        private_index.is_open.set()
        assert [*threads.map(rates, (first, second), ["priced"] * 2)] == ["2.0", "2.0"]
    assert [len(name) for name in environments(tmp_path)] == [32]


def test_an_environment_over_the_bound_goes_once_it_is_unused(serve, tmp_path, private_index):
    save(tmp_path / "models/priced", needing(private_index, "1.0"))
    with serve("--cache-size", "1MB") as server:
        assert (rates(server, "priced"), len(environments(tmp_path))) == ("1.0", 1)
        server.post("/models/priced/unload").raise_for_status()
        assert environments(tmp_path) == []


def test_a_pack_holds_pins_and_no_credentials(tmp_path, private_index):
    save(tmp_path / "models/priced/3", f"--extra-index-url {private_index.url}\nrates")
    assert "--trust-models" in run_cli("pack", tmp_path / "models", "-o", tmp_path / "out").stderr
    assert not run_cli("pack", tmp_path / "models", "-o", tmp_path / "out", "--trust-models").returncode
    (pins,) = tmp_path.glob("out/environments/pins/*")
    assert "rates==2.0\n" in pins.read_text()
    assert not [path for path in tmp_path.glob("out/**/*") if path.is_file() and b"hunter2" in path.read_bytes()]
