"""A transformers pipeline behind FastAPI, with modelpool's bodies."""

import io
import os
import threading

from fastapi import Body, FastAPI
from PIL import Image

from modelpool.runtime.library.torchvision_import import import_torchvision

import_torchvision()

from transformers import pipeline  # noqa: E402

run, app, turn = pipeline(os.environ["TASK"], os.environ["MODEL"], device="cpu"), FastAPI(), threading.Lock()


@app.post("/tag")
def tag(inputs: str = Body(embed=True)) -> dict:
    with turn:  # or 40 threads would fight over the cores
        found = run(inputs, aggregation_strategy="simple")
    return {"outputs": {"entities": [[one | {"score": float(one["score"])} for one in found]]}}


@app.post("/detect")
def detect(image: bytes = Body(media_type="image/jpeg")) -> dict:
    with turn:
        return {"outputs": {"objects": [run(Image.open(io.BytesIO(image)), threshold=0)]}}
