"""Steps of a user's own, for pipelines that tests save."""

import numpy as np
import pandas as pd


def hour_and_instant(table):
    when = table["when"]
    return pd.DataFrame({"hour": when.dt.hour, "days": (when - pd.Timestamp("2024-01-01", tz="UTC")).dt.days})


def with_ratio(table):
    return table.assign(ratio=table["spend"] / 2)


def as_array(table):
    return table.to_numpy()


def lowered(table):
    return table.assign(plan=table["plan"].map({"Basic": "basic", "Pro": "pro"}))


def stripped(texts):
    return [text.strip() for text in texts]


def stripped_series(texts):
    return texts.str.strip()


def adults_only(table):
    if (table["spend"] < 1000).any():
        raise ValueError("too little")
    return table[["spend"]]


def second_part(table):
    return table["plan"].str.split("-", expand=True)[[1]].astype(float).to_numpy()


def two_parts(table):
    table = table.copy()
    table[["letter", "number"]] = table["plan"].str.split("-", expand=True)
    return table[["number"]].astype(float)


def dummies(table):
    return pd.get_dummies(table)


def numbers(table):
    return table[["spend"]]


def lost_column(table):
    return table[["gone"]]


def lost_name(table):
    return table.apply(lambda row: helper(row), axis=1)  # noqa: F821


def always_raises(table):
    raise ValueError("the lookup service is off")


def too_wide(table):
    return np.ones((len(table), 7))
