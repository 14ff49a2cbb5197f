"""The waiting handler behind FastAPI."""

from common import Model
from fastapi import FastAPI
from pydantic import BaseModel
from waiting_handler import after, before

model, app = Model(), FastAPI()


class Body(BaseModel):
    pixels: list[list[float]]


@app.post("/predict")
async def predict(body: Body) -> dict[str, list]:
    return {name: one.tolist() for name, one in after(model.run(await before(body.pixels))["probabilities"]).items()}
