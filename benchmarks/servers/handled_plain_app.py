"""The forest's handler behind FastAPI."""

from common import Model
from fastapi import FastAPI
from forest_handler import after, before
from pydantic import BaseModel

model, app = Model(), FastAPI()


class Body(BaseModel):
    pixels: list[list[float]]


@app.post("/predict")
async def predict(body: Body) -> dict[str, list]:
    return {name: value.tolist() for name, value in after(model.run(before(body.pixels))["probabilities"]).items()}
