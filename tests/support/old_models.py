"""Models that older releases of the libraries really saved, each with that environment's own answers."""

import json
import os
import subprocess
import sys
from importlib.metadata import version

from support.wheels import wheel

ROWS = [{"age": 31.0, "spend": 0.25, "plan": "pro"}, {"age": None, "spend": 0.75, "plan": "basic"}]
_DATA = f"""
import json, pathlib, joblib, numpy as np, pandas as pd
random = np.random.default_rng(0)
table = pd.DataFrame({{"age": random.integers(18, 70, 200) * 1.0, "spend": random.random(200)}})
table["plan"], y = random.choice(["basic", "pro"], 200), np.where(table["spend"] > 0.5, "stays", "leaves")
table.loc[::9, "age"], rows, answers = np.nan, pd.DataFrame({ROWS}), {{}}

def keep(name, model, columns):
    pathlib.Path(name).mkdir()
    joblib.dump(model.fit(table[columns], y), name + "/model.joblib")
    x = rows[columns]
    answers[name] = dict(label=model.predict(x).tolist(), probabilities=model.predict_proba(x).tolist())
"""
_FOREST = """
from sklearn.ensemble import RandomForestClassifier
keep("forest-{}", RandomForestClassifier(5, random_state=0), ["spend"])
"""
_BOOSTING = """
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
columns = make_column_transformer((SimpleImputer(), ["age", "spend"]), (OneHotEncoder(), ["plan"]))
keep("boosting", make_pipeline(columns, HistGradientBoostingClassifier(max_iter=5)), ["age", "spend", "plan"])
"""
_PYFUNC = """
import sys, mlflow.pyfunc
from mlflow.models import infer_signature
sys.path.insert(0, ".")
import tariffs

class Pricer(mlflow.pyfunc.PythonModel):
    def load_context(self, context):
        self.base = float(open(context.artifacts["base"]).read())

    def predict(self, context, model_input, params):
        import rates, tariffs
        price = self.base + model_input["spend"] * rates.RATE * params["times"] + tariffs.of(model_input["plan"])
        return pd.DataFrame({"price": price, "rates": rates.VERSION})

mlflow.pyfunc.save_model(
    "pricer",
    python_model=Pricer(),
    code_paths=["tariffs.py"],
    artifacts={"base": "base"},
    signature=infer_signature(rows, params={"times": 1}),
    pip_requirements=["mlflow-skinny==2.17.2", "pandas==2.1.4", "numpy==1.24.4", "wheels/rates-1.0-py3-none-any.whl"],
)
answers["pricer"] = mlflow.pyfunc.load_model("pricer").predict(rows, params={"times": 3}).to_dict("records")
"""


def run_in(folder, packages, code, python=sys.executable):
    uv = [sys.executable, "-m", "uv", "run", "--quiet", "--isolated", "--no-project", "--python", python]
    command = [*uv, *(f"--with={one}" for one in packages), "python", "-I", "-B", "-c", code]
    return subprocess.check_output(command, cwd=folder, env=os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true"})


def save_three_years(home, python=sys.executable):
    """Returns each model's answers for ROWS. `python` saves the MLflow model."""
    home.mkdir()
    (home / "tariffs.py").write_text("def of(plans):\n    return plans.map({'basic': 1, 'pro': 5})\n")
    (home / "base").write_text("100")
    rates, answers = wheel(home / "pricer-wheels", "rates", "1.0", "RATE = 8"), {}
    for packages, code, interpreter in [
        (["scikit-learn==1.3.2", "numpy==1.26.4", "pandas==2.1.4"], _FOREST.format(13) + _BOOSTING, sys.executable),
        (["scikit-learn==1.5.2", "numpy==2.1.3", "pandas==2.2.3"], _FOREST.format(15), sys.executable),
        ([f"scikit-learn=={version('scikit-learn')}", "pandas"], _FOREST.format("new"), sys.executable),
        (["mlflow-skinny==2.17.2", "numpy==1.24.4", "pandas==2.1.4", "joblib", "scipy", rates], _PYFUNC, python),
    ]:
        answers |= json.loads(run_in(home, packages, f"{_DATA}{code}print(json.dumps(answers))", interpreter))
    rates.parent.rename(home / "pricer/wheels")
    (home / "tariffs.py").unlink()
    return answers


def exchanges(answers):
    """For each model: a route, a body, and the key and value that its reply must have."""
    for name, expected in answers.items():
        if name == "pricer":
            yield (
                "/invocations",
                {"model": name, "dataframe_records": ROWS, "params": {"times": 3}},
                "predictions",
                expected,
            )
        else:
            rows = ROWS if name == "boosting" else [{"spend": row["spend"]} for row in ROWS]
            yield f"/models/{name}/predict", {"instances": rows}, "outputs", expected


def check_three_years(server, answers):
    for route, body, key, expected in exchanges(answers):
        assert server.post(route, json=body).json()[key] == expected
