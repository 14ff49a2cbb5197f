"""W6 to W8: MiniLM from text, and ResNet-50 from JPEG."""

import io
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image

from benchmarks import BUILD, HERE, wire
from benchmarks.contenders import CONTENDERS, FASTAPI, LISTEN
from benchmarks.direct import calls_a_second
from benchmarks.environments import environment, modelpool_packages
from benchmarks.loads import varied
from benchmarks.race import Entrant, Race
from modelpool.runtime import load

MINILM, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-50"
TUNED = BUILD / "tuned"
TORCH = "torch==2.13.0"
JSON = {"content-type": "application/json"}
QUIET = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0"}
OURS = partial(environment, "modelpool", modelpool_packages())
EXPORTER = partial(environment, "export", f"{TORCH} {modelpool_packages(extras='[generate,timm]')} gguf")


@cache
def exported(repository: str) -> Path:
    if not (folder := BUILD / "models" / repository.partition("/")[2]).exists():
        subprocess.run([EXPORTER() / "modelpool", "export", f"hf://{repository}", "-o", folder], check=True)
    return folder


@cache
def original(repository: str = MINILM) -> str:
    from huggingface_hub import snapshot_download

    return snapshot_download(repository, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])


@cache
def tuned(repository: str, tolerance: float) -> Path:
    """Leaves a tuned copy in TUNED. Its samples are like the load's requests, and are none of them."""
    shutil.rmtree(folder := TUNED / repository, ignore_errors=True)
    shutil.copytree(exported(repository), folder)
    if repository == MINILM:
        (samples := folder / "samples.txt").write_text("\n".join(texts(96, seed=1)))
    else:
        (samples := folder / "samples").mkdir()
        for seed in range(100, 132):
            (samples / f"{seed}.jpg").write_bytes(photo(seed))
    tune = [OURS() / "modelpool", "tune", folder, "--example", samples, "--tolerance", str(tolerance)]
    subprocess.run(tune, check=True, stdout=sys.stderr)
    return OURS()


@cache
def llama(repository: str = MINILM) -> Path:
    """Leaves the model's weights in `gguf_of(repository)`."""
    if not (home := BUILD / "llama").exists():
        subprocess.run(["micromamba", "create", "-qy", "-p", home, "-c", "conda-forge", "llama.cpp=*=cpu*"], check=True)
    if not (target := gguf_of(repository)).exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run([EXPORTER() / "python", HERE / "make_gguf.py", original(repository), target], check=True)
    return home / "bin"


def gguf_of(repository: str) -> Path:
    return BUILD / "models" / f"{repository.partition('/')[2]}.gguf"


def texts(count: int, seed: int = 0) -> list[str]:
    """Of 5 to 200 tokens, evenly. Each word is one token."""
    words = [word for word in (exported(MINILM) / "vocab.txt").read_text().split()[2000:9000] if word.isalpha()]
    random = Random(seed)
    return [" ".join(random.choices(words, k=random.randint(3, 198))) for _ in range(count)]


def engine_on(sample: list[str]):
    """Each call runs one batch of the texts, sorted by length. Larger batches than these are slower."""
    import onnxruntime as ort
    from tokenizers import Tokenizer

    options, tokenizer = ort.SessionOptions(), Tokenizer.from_file(str(exported(MINILM) / "tokenizer.json"))
    options.intra_op_num_threads = 1
    tokenizer.no_truncation()
    tokenizer.enable_padding()
    session, ordered, feeds = (
        ort.InferenceSession(exported(MINILM) / "model.onnx", options),
        sorted(sample, key=lambda text: text.count(" ")),
        [],
    )
    while ordered:
        count = max(1, 256 // (ordered[0].count(" ") + 3))
        batch, ordered = tokenizer.encode_batch(ordered[:count]), ordered[count:]
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        feeds.append({name: np.array([getattr(one, key) for one in batch]) for name, key in fields.items()})
    return lambda: [session.run(None, feed) for feed in feeds]


def text_servers(workers: int) -> dict[str, Entrant]:
    def vectors(reply: bytes) -> object:
        return [one["embedding"] for one in json.loads(reply)["data"]]

    def entrant(programs, command: str, path: str = "/v1/embeddings", **env: str) -> Entrant:
        return Entrant(programs, command, path, vectors, QUIET | env)

    serve, threads = "{bin}/modelpool serve --port {port} --timeout 300 minilm=", str(2 // workers)
    wrapped = f"{{bin}}/uvicorn {LISTEN} --workers {workers} --no-access-log --log-level warning embeddings_app:app"
    infinity = partial(environment, "infinity", f"{TORCH} infinity-emb[server,torch]==0.0.78")
    fastembed = partial(environment, "fastembed", f"fastembed==0.10.0 orjson {FASTAPI}")
    return {
        "modelpool": entrant(OURS, f"{serve}{exported(MINILM)}"),
        "modelpool-tuned": replace(entrant(partial(tuned, MINILM, 0.02), f"{serve}{TUNED / MINILM}"), tolerance=0.06),
        "Infinity": entrant(
            infinity,
            f"{{bin}}/infinity_emb v2 {LISTEN} --model-id {original()} --served-model-name minilm --engine torch "
            "--device cpu --no-bettertransformer --no-model-warmup --batch-size 4 --log-level error",
            "/embeddings",
        ),
        # Its GELU comes from a half-precision table.
        "llama.cpp": replace(
            entrant(
                llama,
                f"{{bin}}/llama-server {LISTEN} -m {gguf_of(MINILM)} --embeddings --pooling mean "
                "--offline -t 2 -np 2 -c 1024 --cache-ram 0 --log-disable",
            ),
            tolerance=2e-3,
        ),
        "fastembed": entrant(
            fastembed, wrapped, LIBRARY="fastembed", MODEL=str(exported(MINILM)), OMP_NUM_THREADS=threads
        ),
        "sentence-transformers": entrant(
            EXPORTER, wrapped, LIBRARY="sentence-transformers", MODEL=original(), OMP_NUM_THREADS=threads
        ),
    }


def text_race(requests: list[list[str]], connections: int) -> Race:
    messages = [(json.dumps({"model": "minilm", "input": some}).encode(), JSON) for some in requests]
    with load(exported(MINILM)) as program:
        expected = program.predictor().run({"text": requests[0]})["embedding"]
    sample = [text for some in requests for text in some][:128]

    def alone(seconds: int) -> float:
        return len(sample) * calls_a_second(partial(engine_on, sample), seconds)

    servers = text_servers(min(2, connections))
    if (each := len(requests[0])) == 1:
        del servers["modelpool-tuned"]
    is_busy = connections > 1
    return Race(connections, messages, expected, servers, each, alone if is_busy else None, is_busy, each > 1)


def photo(seed: int) -> bytes:
    noise = np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)
    Image.fromarray(noise).resize((640, 480), Image.Resampling.BICUBIC).save(stream := io.BytesIO(), "JPEG", quality=90)
    return stream.getvalue()


def image_race(connections: int) -> Race:
    """mosec, the best peer on W5, is spared the decoding: it gets tensors."""
    with load(exported(RESNET)) as program:
        expected = program.predictor().run([[photo(0)]])["scores"]

    def scores(reply: bytes) -> object:
        return json.loads(reply)["outputs"]["scores"]

    serve, workers, mosec = "{bin}/modelpool serve --port {port} ", min(2, connections), CONTENDERS["mosec"]
    settings = {"WORKERS": str(workers), "ORT_THREADS": str(2 // workers), "BATCH": "1", "WIRE": "binary"}
    ours = Entrant(OURS, f"{serve}{exported(RESNET)}", "/predict", scores)
    servers = {
        "modelpool": ours,
        "modelpool, from a tensor": replace(
            ours, path="/predict?method=forward", read=lambda _: expected, messages=varied("resnet50", wire.npy)
        ),
        "modelpool-tuned": Entrant(
            partial(tuned, RESNET, 0.25), f"{serve}{TUNED / RESNET}", "/predict", scores, tolerance=0.1
        ),
        "mosec, from a tensor": Entrant(
            partial(environment, mosec.environment, mosec.packages),
            mosec.command,
            mosec.binary[0],
            lambda _: expected,
            settings | {"MODEL": str(exported(RESNET) / "model.onnx")},
            varied("resnet50", mosec.binary[1]),
        ),
    }
    if connections == 1:
        del servers["modelpool-tuned"]
    return Race(connections, [(photo(seed), {"content-type": "image/jpeg"}) for seed in range(8)], expected, servers)


RACES = {
    "W6": lambda: text_race([[text] for text in texts(256)], 32),
    "W7": lambda: text_race([texts(1024)[at::16] for at in range(16)], 16),
    "W6-lone": lambda: text_race([[" ".join(text.split()[:7])] for text in texts(256)], 1),
    "W8": partial(image_race, 4),
    "W8-lone": partial(image_race, 1),
}
