"""Tells these libraries' files from others with the same suffix, without loading them."""

import re
from contextlib import suppress
from pathlib import Path

PICKLES = (".joblib", ".pkl")
OWN_SUFFIXES = (*PICKLES, ".skops", ".ubj", ".xgb", ".lgb", ".cbm")
_BEGINNINGS = {".json": re.compile(r'\s*\{\s*"(learner|Config)"\s*:'), ".txt": re.compile(r"tree\r?\nversion=v")}


def is_table_model(path: Path) -> bool:
    if (suffix := path.suffix.lower()) in _BEGINNINGS:
        with suppress(OSError), path.open("rb") as file:
            return bool(_BEGINNINGS[suffix].match(file.read(64).decode("utf-8-sig", "replace")))
    return suffix in OWN_SUFFIXES


def is_pickle(path: Path) -> bool:
    return path.suffix.lower() in PICKLES
