"""Tables in and out, on ONNX models. tests/tables covers the tabular libraries."""

import csv
import io
import pickle

import pytest

from support import models
from support.server import assert_error, run_cli, serving

COLUMNS = """(string[N, 1] zip, float[N, 1] size, int64[N] rooms)
=> (string[N, 1] code, float[N, 1] area, int64[N] beds) {
    code = Identity(zip)  area = Add(size, size)  beds = Identity(rooms)
}"""
CLEAN = 'zip,size,rooms\n01234,1.5,3\nNA,,4\n"Zürich,\nWest",2.25,5\n'
EXPECTED = {"code": [["01234"], ["NA"], ["Zürich,\nWest"]], "area": [[3], ["NaN"], [4.5]], "beds": [3, 4, 5]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("tables")
    models.save(models.build(COLUMNS), home / "homes.onnx")
    models.save(models.build("(float[N, 2] x) => (float[N, 2] y) { y = Neg(x) }"), home / "pair.onnx")
    (home / "pair.toml").write_text('columns = ["left", "right side"]')
    with serving(home) as server:
        yield server


def send(server, text, query="", model="homes", **headers):
    return server.post(f"/models/{model}/predict{query}", content=text, headers={"content-type": "text/CSV", **headers})


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n").replace(",\r\nW", ",\nW") + ",,\r\n\r\n",
        'zip;size;rooms\n01234;1,5;3\nNA;;4\n\n"Zürich,\nWest";2,25;5',
        'Rooms\t ZIP \tSize\n3.0\t01234\t1.5\n4\tNA\tNA\n5\t"Zürich,\nWest"\t2.25\n',
        'Homes for sale, by size\n\n,zip,size,rooms\n0,01234,1.5,3\n1,NA,,4\n2,"Zürich,\nWest",2.25,5\n',
        'zip, size, rooms\n01234, 1.5, 3\nNA, , 4\n"Zürich,\nWest", 2.25, 5\n',
    ],
    ids=["clean", "excel", "semicolons", "tabs", "title and index", "spaces"],
)
def test_csv_as_people_save_it(server, text):
    assert send(server, text).json()["outputs"] == EXPECTED


@pytest.mark.parametrize(
    ("text", "causes"),
    [
        ("zip,size,rooms\na,1,5,3", ["row 0 has 4 cells", "decimal comma"]),
        ("zip;size;rooms\na;1,500;3", ['row 0, column "size"', "decimal=,"]),
        ("zip;size;rooms\na;1,5;3\nb;1.500;3", ['row 1, column "size"', "has a point"]),
        ("zip,size,rooms\na,1,3\nb,1,", ['row 1, column "rooms"', "missing"]),
        ("zip,size,rooms\na,1,3.5", ['row 0, column "rooms"', "3.5"]),
        ("zip,size,rooms\na,1_0,3", ["expected a number"]),
        ("zip,size,rooms\na,1,3\n,,\nb,1,3", ["row 1 has only empty cells"]),
        ('zip,size,rooms\n"a,1,3', ["not valid CSV"]),
        ("zip,size,rooms,id\na,1,3,7", ['unknown column "id"', '"keep"']),
        ("zip,sise,rooms\na,1,3", ['did you mean "size"']),
        ("zip,size,size,rooms\na,1,1,3", ["twice"]),
        ("a,1,3", ["needs a header"]),
        (CLEAN.encode("cp1252"), ["UTF-8"]),
    ],
)
def test_csv_that_could_be_misread_is_refused(server, text, causes):
    assert_error(send(server, text), 400, *causes)


def test_json_tables_match_columns_by_name(server):
    rows = [{"rooms": 3, "id": 7, "zip": "01234", "size": None}]
    split = {"columns": [*rows[0]], "data": [[*rows[0].values()]], "index": [9]}
    for body in ({"instances": rows}, {"dataframe_records": rows}, {"dataframe_split": split}):
        reply = server.post("/models/homes/predict", json=body | {"keep": ["id"]}).json()
        assert reply["outputs"] == {"id": [7], "code": [["01234"]], "area": [["NaN"]], "beds": [3]}
    by_row = server.post("/v1/models/homes:predict?keep=id", json={"instances": rows}).json()
    assert by_row == {"predictions": [{"id": 7, "code": ["01234"], "area": ["NaN"], "beds": 3}]}


def test_a_matrix_takes_a_table_once_its_columns_are_named(server):
    assert send(server, "Right Side;left\n1,500;2", "?decimal=,", "pair").json()["outputs"] == {"y": [[-2, -1.5]]}
    assert server.post("/models/pair/predict", json={"instances": [{"x": [1, 2]}]}).json()["outputs"] == {
        "y": [[-1, -2]]
    }


def test_text_in_a_csv_reply_is_never_a_formula(server):
    reply = send(server, "zip,size,rooms,note\n=1+1,0.1,-3,-5\n@x,1,1,-1+2", "?keep=note", accept="text/csv")
    expected = [["note", "code", "area", "beds"], ["-5", "'=1+1", "0.2", "-3"], ["'-1+2", "'@x", "2.0", "1"]]
    assert list(csv.reader(io.StringIO(reply.text))) == expected


def test_a_file_is_scored_on_the_base_install(server, tmp_path):
    (path := tmp_path / "my homes.CSV").write_text(
        "left;right side\n" + "".join(f"{row},5;1\n" for row in range(20_000))
    )
    done = run_cli("predict", "pair", path, "--url", server.url)
    assert done.stdout.split() == ["y_0,y_1", *(f"-{row}.5,-1.0" for row in range(20_000))], done.stderr
    assert (
        "pip install '.[tables]'"
        in run_cli("predict", "pair", path, "-o", tmp_path / "a.parquet", "--url", server.url).stderr
    )
    assert list(tmp_path.iterdir()) == [path]


def test_stray_files_beside_a_graph_are_not_models(tmp_path):
    for place in ("a.onnx", "b/1/model.onnx"):
        models.save(models.dense(), tmp_path / place)
    for folder in (tmp_path, tmp_path / "b", tmp_path / "b/1"):
        for name in ("labels.txt", "config.json", "scaler.pkl", "model.pkl", "a.joblib", "model.txt"):
            (folder / name).write_bytes(pickle.dumps(1) if name[-1] in "lb" else b'{"tree": 1}')
    with serving(tmp_path, "--trust-models") as server:
        assert [(row["name"], row["state"], row["warning"]) for row in server.get("/models").json()["models"]] == [
            ("a", "ready", None),
            ("b", "ready", None),
        ]


@pytest.mark.parametrize(
    ("name", "line"),
    [("a.h5", 'format="onnx"'), ("a.pt", "torch.onnx.export"), ("a.cbm", "catboost"), ("saved_model.pb", "tf2onnx")],
)
def test_another_format_gets_the_line_that_converts_it(tmp_path, name, line):
    (tmp_path / name).write_text("x")
    assert line in run_cli("serve", tmp_path if name.endswith("pb") else tmp_path / name).stderr
