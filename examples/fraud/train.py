"""Trains a model on made-up payments, and saves it beside the handler."""

from pathlib import Path

import numpy as np
import pandas as pd
import skops.io
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

random = np.random.default_rng(0)
payments = pd.DataFrame({"surprise": random.normal(0, 1.5, 2000), "country": random.choice(["DE", "FR", "US"], 2000)})
is_fraud = payments["surprise"] + (payments["country"] == "US") + random.normal(0, 0.5, 2000) > 2.5
columns = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["country"]), remainder="passthrough")
skops.io.dump(
    make_pipeline(columns, LogisticRegression()).fit(payments, is_fraud), Path(__file__).with_name("model.skops")
)
