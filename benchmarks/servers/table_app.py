"""A tabular model behind FastAPI, as people write it by hand."""

import pandas as pd
from fastapi import FastAPI
from pydantic import BaseModel
from table_model import probabilities

app = FastAPI()


class Body(BaseModel):
    instances: list[dict[str, float | str | None]]


@app.post("/predict")
async def predict(body: Body) -> dict[str, dict[str, list]]:
    return {"outputs": {"probabilities": probabilities(pd.DataFrame(body.instances)).tolist()}}
