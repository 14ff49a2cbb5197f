"""A tabular model in mosec. A booster gets a matrix, since making a data frame would cost more than its trees."""

import numpy as np
import orjson
import pandas as pd
from mosec import Server, Worker
from table_model import PATH, model, probabilities


class Table(Worker):
    def deserialize(self, data):
        return orjson.loads(data)["instances"][0]

    def serialize(self, data):
        return orjson.dumps({"outputs": {"probabilities": [data]}})

    def forward(self, data):
        return probabilities(pd.DataFrame(data)).tolist()


class Booster(Table):
    def __init__(self):
        super().__init__()
        self.names = model.feature_name()
        coded = [self.names[at] for at in model.params.get("categorical_feature") or ()]
        codes = ({value: code for code, value in enumerate(values)} for values in model.pandas_categorical or ())
        self.codes = dict(zip(coded, codes, strict=True))

    def forward(self, data):
        for name, codes in self.codes.items():
            for row in data:
                row[name] = codes.get(row[name], np.nan)
        scores = model.predict(np.array([[row[name] for name in self.names] for row in data]), num_threads=1)
        return [[1 - score, score] for score in scores.tolist()]


if __name__ == "__main__":
    server = Server()
    server.append_worker(Booster if PATH.endswith(".txt") else Table, num=2, max_batch_size=16, max_wait_time=1)
    server.run()
