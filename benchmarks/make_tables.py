"""Trains the tabular loads' models on flights: `make_tables.py FOLDER`."""

import json
import sys
from importlib.metadata import version
from pathlib import Path

import joblib
import lightgbm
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
answers = {
    "booster.txt": booster.predict_proba(coded[:1]).tolist(),
    "pipeline.joblib": linear.predict_proba(table[:1]).tolist(),
}
versions = " ".join(f"{name}=={version(name)}" for name in ("lightgbm", "scikit-learn", "pandas"))
(folder / "row.json").write_text(json.dumps({"row": table[:1].to_dict("records")[0], "versions": versions, **answers}))
