import shutil

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

from modelpool.service.inference.state import DEMO
from support import models, recurrent, tasks, yielding
from support.browser import DESK, PHONE, chromium, watched_page
from support.server import eventually, serving

FORKS = """
outputs = ["vector", "label"]
[[step]]
model = "embed"
outputs = { embedding = "vector" }
[[step]]
model = "mood"
[[step]]
name = "shift"
model = "eight"
inputs = { x = "vector" }
"""
QUOTE = """
def predict(postcode: list[str], spend: list[float | None]) -> dict:
    quotes = [f"{place}:{amount}" for place, amount in zip(postcode, spend)]
    return {"quote": quotes, "letters": [list(place) for place in postcode]}
"""


@pytest.fixture(scope="session")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with watched_page(browser) as page:
        yield page


@pytest.fixture
def phone(browser):
    with watched_page(browser, viewport=PHONE) as page:
        yield page


@pytest.fixture(params=[PHONE, DESK], ids=["phone", "desk"])
def window(request, browser):
    with watched_page(browser, viewport=request.param) as page:
        yield page


@pytest.fixture(scope="session")
def plans(kinds, home):
    """Serves a table model with 15 classes, and gives its own probabilities for sizes and plans."""
    random = np.random.default_rng(0)
    table = pd.DataFrame({"size": random.random(90) * 3, "plan": random.choice(["", "basic", "plus"], 90)})
    columns = make_column_transformer(("passthrough", ["size"]), (OneHotEncoder(), ["plan"]))
    model = make_pipeline(columns, LogisticRegression()).fit(table, np.arange(90) % 15)
    joblib.dump(model, home / "plans.joblib")
    dated = make_column_transformer((OrdinalEncoder(), ["day"]))
    joblib.dump(dated.fit(pd.DataFrame({"day": pd.to_datetime(["2024-01-31"])})), home / "dated.joblib")
    eventually(lambda: kinds.states("plans") == kinds.states("dated") == {"1": "ready"})
    return lambda sizes, names: model.predict_proba(pd.DataFrame({"size": sizes, "plan": names}))


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    tasks.embedder(folder / "embed")
    tasks.classifier(folder / "mood")
    tasks.classifier(folder / "rank", ["LABEL_0"])
    tasks.image_classifier(folder / "see")
    tasks.tagger(folder / "tag")
    tasks.detector(folder / "find")
    yielding.counting(folder / "counting")
    tally = recurrent.TALLY.format(decay=1)
    for name, text in {"forks/pipeline.toml": FORKS, "quote/handler.py": QUOTE, "tally/handler.py": tally}.items():
        (folder / name).parent.mkdir()
        (folder / name).write_text(text)
    named = {"eight": models.identity(shape="[N, 8]"), "wide": models.identity(shape="[1, 40000]")}
    for name, model in (named | {"floats": models.identity(), "int64": models.identity("int64")}).items():
        models.save(model, folder / f"{name}.onnx")
    np.savez(folder / "wide.example.npz", x=np.arange(40_000, dtype=np.float32)[None])
    (folder / "digits/1").mkdir(parents=True)
    shutil.copy(DEMO, folder / "digits/1/model.onnx")
    return folder


@pytest.fixture(scope="session")
def kinds(home):
    """A server with a model of each kind."""
    with serving(home, "--trust-models", "--poll-interval", "0.1", "--max-traces", "3") as server:
        yield server
