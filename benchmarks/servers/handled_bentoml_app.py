"""The forest's handler as a BentoML service."""

import bentoml
from common import WORKERS, Model
from forest_handler import after, before


@bentoml.service(workers=WORKERS, logging={"access": {"enabled": False}}, metrics={"enabled": False})
class Service:
    def __init__(self):
        self.model = Model()

    @bentoml.api
    async def predict(self, pixels: list[list[float]]) -> dict[str, list]:
        return {name: out.tolist() for name, out in after(self.model.run(before(pixels))["probabilities"]).items()}
