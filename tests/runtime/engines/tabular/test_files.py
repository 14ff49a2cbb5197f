"""Files that need the tables extra, scored by `modelpool predict` and compared with scikit-learn."""

import gzip
import io

import joblib
import openpyxl
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from support.server import run_cli, serving

TABLE = pd.DataFrame({"zip": ["01234", "NA", "75"], "spend": [1.125, 1200.0, 2.375]})
MODEL = make_pipeline(make_column_transformer((OneHotEncoder(), ["zip"]), ("passthrough", ["spend"])), Ridge())
EXPECTED = pytest.approx(MODEL.fit(TABLE, [5, 1, 9]).predict(TABLE))
HEADER = ["zip", "spend"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    joblib.dump(MODEL, path := tmp_path_factory.mktemp("files") / "m.joblib")
    with serving(path, "--trust-models") as server:
        yield server


def predict(server, path, *options):
    return run_cli("predict", "m", path, "--url", server.url, *options)


def predictions(done):
    assert done.returncode == 0, done.stderr
    return list(pd.read_csv(io.StringIO(done.stdout))["prediction"])


def workbook(folder, *sheets):
    book = openpyxl.Workbook()  # whose first sheet stays empty
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(path := folder / "My rows.XLSX")
    return path


def test_a_workbook_is_scored(server, tmp_path):
    rows = [["Spend, by town"], [], [None, *HEADER], [None, "01234", 1.125], [None, "NA", 1200], [None, 75, 2.375]]
    assert predictions(predict(server, workbook(tmp_path, [["Notes"]], rows))) == EXPECTED


def test_decimal_applies_only_to_a_workbooks_text(server, tmp_path):
    path = workbook(tmp_path, [HEADER, ["01234", 1.125], ["NA", "1.200"], ["75", 2.375]])
    assert "--decimal=. or --decimal=," in predict(server, path).stderr
    assert predictions(predict(server, path, "--decimal=,")) == EXPECTED


@pytest.mark.parametrize(
    ("sheets", "cause"),
    [
        ([[HEADER, ["NA", "=1+1"]]], "B2 has no saved result"),
        ([[HEADER, ["NA", "#DIV/0!"]]], 'row 0, column "spend"'),
        ([[HEADER, ["NA", 1]]] * 2, "hide all but one"),
    ],
)
def test_a_workbook_that_could_be_misread_is_refused(server, tmp_path, sheets, cause):
    assert cause in predict(server, workbook(tmp_path, *sheets)).stderr


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.xlsx", b"zip,spend", "can't be read as an .xlsx"),
        ("a.csv.gz", gzip.compress(b"zip,spend\nNA,1\n")[:-4], "not a whole gzip file"),
        ("a.jsonl", b'{"zip": "NA", "spend": 1}\n{"zip"', "line 2"),
        ("a.jsonl", b'{"zip": "NA", "spend": 1}\n' * 17_000 + b'{"zip": "NA", "spend": "x"}', "row 17000"),
    ],
    ids=["workbook", "gzip", "line", "row"],
)
def test_a_damaged_file_names_its_fault(server, tmp_path, name, content, cause):
    (path := tmp_path / name).write_bytes(content)
    assert cause in predict(server, path, "-o", tmp_path / "out.parquet").stderr
    assert list(tmp_path.iterdir()) == [path]


def test_sagemakers_csv_is_in_the_order_of_training(server):
    body = TABLE.to_csv(header=False, index=False)
    reply = server.post("/invocations", content=body, headers={"content-type": "text/csv"})
    assert reply.json()["predictions"] == EXPECTED
