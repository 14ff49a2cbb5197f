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


def joined(table):
    return table.astype(str).apply("_".join, axis=1).to_frame()


def as_text(table):
    return table.astype(str)


def digits(table):
    return table.astype(str).map(len)


def negated(table):
    return (~table).astype(float)


def with_guest(table):
    return table.assign(guest=~table["member"] * 1.0)


def total(table):
    return (table["a"] + table["b"]).astype(float).to_frame()


def is_one(table):
    return (table == "1").astype(float)


def is_yes(table):
    return (table == "yes").astype(float)


def is_two(table):
    return (table == 2).astype(float)


def region(table):
    return table["a"].astype(str).str[:2].astype(int).to_frame()


def last_digit(table):
    return table % 10


def lengths(table):
    return np.c_[table["a"].str.len(), table["b"].str.len(), np.log1p(table["c"])]


def binned(table):
    return table.assign(a=pd.cut(table["a"], [0, 18, 60]))


def epoch(table):
    return table.astype("int64") // 10**9


def parsed_hour(table):
    return pd.to_datetime(table["a"]).dt.hour.to_frame()
