"""W15 and W16: entities and detection, beside transformers' own pipelines."""

import json

from huggingface_hub.constants import HF_HUB_CACHE

from benchmarks.contenders import LISTEN
from benchmarks.race import Entrant, Race
from benchmarks.text_and_images import EXPORTER, JSON, OURS, QUIET, exported, photo, texts
from modelpool.runtime import load

NER, DETR = "dslim/bert-base-NER", "facebook/detr-resnet-50"


def scores(outputs: dict) -> list[float]:
    return [one["score"] for one in next(iter(outputs.values()))[0]]


def race(task: str, model: str, route: str, messages: list, first: dict, connections: int, tolerance: float) -> Race:
    def read(reply: bytes) -> list[float]:
        return scores(json.loads(reply)["outputs"])

    def peer(workers: int) -> Entrant:
        command = (
            f"{{bin}}/uvicorn {LISTEN} --workers {workers} --no-access-log --log-level warning transformers_app:app"
        )
        env = {"TASK": task, "MODEL": model, "OMP_NUM_THREADS": str(2 // workers), "HF_HUB_CACHE": HF_HUB_CACHE}
        return Entrant(EXPORTER, command, route, read, QUIET | env, tolerance=tolerance)

    with load(exported(model)) as program:
        expected = scores(program.predictor().run(first))
    path = "/predict?threshold=0" if "threshold" in first else "/predict"
    ours = Entrant(OURS, f"{{bin}}/modelpool serve --port {{port}} {exported(model)}", path, read)
    entrants = {"modelpool": ours, "transformers, 2 workers": peer(2), "transformers, 1 worker": peer(1)}
    return Race(connections, messages, expected, entrants, sends_each_once=True)


def entities() -> Race:
    sample = ["Marie Curie left Warsaw for Paris.", *(" ".join(text.split()[:60]) for text in texts(127))]
    messages = [(json.dumps({"inputs": text}).encode(), JSON) for text in sample]
    return race("ner", NER, "/tag", messages, {"text": sample[:1]}, 16, 1e-4)


def detection() -> Race:
    """transformers resizes with torchvision here, which is its fastest way, and gives slightly other pixels."""
    messages = [(photo(seed), {"content-type": "image/jpeg"}) for seed in range(8)]
    return race("object-detection", DETR, "/detect", messages, {"image": [photo(0)], "threshold": 0}, 4, 0.05)


RACES = {"W15": entities, "W16": detection}
