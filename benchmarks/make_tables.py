"""Trains the tabular loads' models, on flights and on made-up numbers: `make_tables.py FOLDER`."""

import json
import sys
from importlib.metadata import version
from pathlib import Path

import joblib
import lightgbm
import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

from support.flights import as_categories, flights, pipeline

(folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
table, delay = flights()
table = table.dropna().pipe(lambda whole: pd.concat([whole[:1], table.drop(whole.index[:1])]))
is_late, coded = delay[table.index] > 0, as_categories(table)
booster = lightgbm.LGBMClassifier(verbose=-1).fit(coded, is_late)
booster.booster_.save_model(folder / "booster.txt")
joblib.dump(linear := pipeline(LogisticRegression()).fit(table, is_late), folder / "pipeline.joblib")
pd.concat([table] * 20, ignore_index=True).to_parquet(folder / "many.parquet")
random = np.random.default_rng(0)
numbers = pd.DataFrame(random.normal(size=(20_000, 20)).round(4)).add_prefix("feature_")
dense = lightgbm.LGBMClassifier(verbose=-1).fit(numbers, np.sin(numbers.sum(axis=1)) + numbers.iloc[:, 0] > 0)
dense.booster_.save_model(folder / "numbers.txt")
trained = {
    "numbers.txt": (dense, numbers, numbers),
    "booster.txt": (booster, coded, table.dropna()),
    "pipeline.joblib": (linear, table, table.dropna()),
}
made = {
    file: {"expected": model.predict_proba(as_fitted[:1]).tolist(), "rows": sent.to_dict("records")}
    for file, (model, as_fitted, sent) in trained.items()
}
versions = " ".join(f"{name}=={version(name)}" for name in ("lightgbm", "scikit-learn", "pandas"))
(folder / "rows.json").write_text(json.dumps({"versions": versions, **made}))
