from contextlib import ExitStack

import httpx

from support import models
from support.programs import HAPROXY, background, need
from support.server import eventually, free_port, serving
from support.traffic import traffic


def test_restarting_each_replica_in_turn_fails_no_request(tmp_path):
    model, front, ports = models.save(models.scale(2), tmp_path / "m.onnx"), free_port(), [free_port(), free_port()]
    (tmp_path / "haproxy.cfg").write_text(HAPROXY.format(front, *ports))
    with ExitStack() as stack:

        def start(port):
            return stack.enter_context(serving(model, "--shutdown-grace", 2, port=port))

        def await_traffic(replica):
            eventually(lambda: replica.metric("modelpool_requests_total") > 50)

        replicas = [start(port) for port in ports]
        stack.enter_context(background(need("haproxy", "haproxy"), "-f", tmp_path / "haproxy.cfg"))
        proxy = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{front}", timeout=30, trust_env=False))
        eventually(lambda: proxy.get("/readyz").is_success)
        with traffic(lambda: proxy.post("/predict", json={"inputs": [[1, 2]]}).text) as answers:
            for replica in replicas:
                await_traffic(replica)
                replica.process.terminate()
                assert replica.process.wait(30) == 0
                await_traffic(start(replica.port))
    assert set(answers) == {'{"model":"m","version":"1","outputs":{"y":[[2.0,4.0]]}}'}
