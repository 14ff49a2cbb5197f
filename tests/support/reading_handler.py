"""A model, `reads`, whose handler opens a file of its own at each request."""

from support.server import eventually
from support.traffic import traffic

_HANDLER = """
from pathlib import Path
HERE = Path(__file__).resolve().parent
def predict(x: int):
    return {"y": int((HERE / "number.txt").read_text())}
"""
FILES = {
    f"{place}/{name}": text
    for place in ("1", "candidates/2", "candidates/3")
    for name, text in (("handler.py", _HANDLER), ("number.txt", place[-1]))
}


def release_under_traffic(client, *servers):
    def versions(**options):
        replies = [server.predict("reads", 1, **options).raise_for_status().json() for server in servers]
        assert all(reply["outputs"]["y"] == int(reply["version"]) for reply in replies)
        return {reply["version"] for reply in replies}

    eventually(lambda: all(server.states("reads").get("1") == "ready" for server in servers))
    with traffic(versions, 1):
        client.canary("reads", 3, share=1)
        eventually(lambda: versions() == {"3"})
        client.discard("reads", 3)
        with traffic(lambda: versions(version=2), 1):
            client.promote("reads", 2)
            eventually(lambda: versions() == {"2"})
        client.rollback("reads")
        eventually(lambda: versions() == {"1"})
    assert client.release("reads").default == "1"
