"""A tabular model in MLServer, whose adaptive batching joins the requests' columns."""

import pandas as pd
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceRequest, InferenceResponse
from table_model import probabilities


class Runtime(MLModel):
    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        scores = probabilities(pd.DataFrame({column.name: list(column.data) for column in payload.inputs}))
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("probabilities", scores)])
