"""What the tabular peers share. As a script, it gives its own rows a second: `table_model.py TABLE SECONDS`."""

import os
import sys
import time

import joblib
import lightgbm
import numpy as np
import pandas as pd

PATH = os.environ["MODEL"]
model = lightgbm.Booster(model_file=PATH) if PATH.endswith(".txt") else joblib.load(PATH)


def probabilities(table):
    if not PATH.endswith(".txt"):
        return model.predict_proba(table)
    texts = [name for name, kind in table.dtypes.items() if kind.kind == "O"]
    late = model.predict(table.astype(dict.fromkeys(texts, "category")))
    return np.stack([1 - late, late], 1)


if __name__ == "__main__":
    rows, started, calls = pd.read_parquet(sys.argv[1]), time.perf_counter(), 0
    while (taken := time.perf_counter() - started) < float(sys.argv[2]):
        probabilities(rows)
        calls += 1
    print(calls * len(rows) / taken)
