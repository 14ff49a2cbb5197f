"""fastembed or sentence-transformers behind FastAPI, with OpenAI's route."""

import os
import threading

import orjson
from fastapi import FastAPI, Response
from pydantic import BaseModel

BATCH = 4  # on a CPU, larger batches lose more to padding than they gain

if os.environ["LIBRARY"] == "fastembed":
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model("minilm", PoolingType.MEAN, True, ModelSource(hf="none"), 384, "model.onnx")
    model = TextEmbedding("minilm", specific_model_path=os.environ["MODEL"], threads=int(os.environ["OMP_NUM_THREADS"]))

    def encode(texts):
        return list(model.embed(texts, batch_size=1))  # it doesn't sort by length
else:
    from modelpool.runtime.library.torchvision_import import import_torchvision

    import_torchvision()
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(os.environ["MODEL"], device="cpu")

    def encode(texts):
        return model.encode(texts, batch_size=BATCH)


class Body(BaseModel):
    model: str
    input: list[str]


app, turn = FastAPI(), threading.Lock()


@app.post("/v1/embeddings")
def embeddings(body: Body) -> Response:
    with turn:  # or 40 threads would fight over the cores
        vectors = encode(body.input)
    data = [{"object": "embedding", "index": index, "embedding": one} for index, one in enumerate(vectors)]
    return Response(orjson.dumps({"data": data}, option=orjson.OPT_SERIALIZE_NUMPY), media_type="application/json")
