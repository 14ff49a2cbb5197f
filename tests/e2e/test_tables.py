"""Tables in and out, on ONNX models. tests/tables covers the tabular libraries."""

import csv
import gzip
import io
import json
import pickle
import re

import pytest

from support import models, tasks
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
    models.save(models.build("(float[N, 3] x) => (float[N, 3] y) { y = Neg(x) }"), home / "matrix.onnx")
    models.save(models.build("(float[N] x) => (float[N] y) { y = Neg(x) }"), home / "single.onnx")
    models.save(models.build("(string[N] text) => (string[N] same) { same = Identity(text) }"), home / "words.onnx")
    tasks.embedder(home / "embed")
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
        ("zip;size;rooms\na;1,5;3\nb;1.500;3", ['row 1, column "size"', "decimal=,"]),
        ("zip;size;rooms\na;1,5;3\nb;1.5;3", ['row 1, column "size"', "another decimal mark"]),
        ("zip;size;rooms\na;1;1.000", ['row 0, column "rooms"', "decimal=. or decimal=,"]),
        ("zip,size,rooms\na,1,3\nb,1.2.3,3", ['row 1, column "size"', "expected a number"]),
        ("zip,size,rooms,a,b,c\na,1,3,,,", ['unknown columns "a", "b", "c"']),
        ("zip,id\na,1", ['no columns "size", "rooms"', 'unknown column "id"']),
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


@pytest.mark.parametrize("delimiter", ";\t|")
def test_numbers_that_could_be_read_two_ways_need_decimal(server, delimiter):
    for mark, other in (".,", ",."):
        text = f"left{delimiter}right side\n1{mark}200{delimiter}-1{mark}250"
        assert_error(send(server, text, model="pair"), 400, 'row 0, column "left"', "decimal=. or decimal=,")
        assert send(server, text, f"?decimal={mark}", "pair").json()["outputs"] == {"y": [[-1.2, 1.25]]}
        assert send(server, text, f"?decimal={other}", "pair").json()["outputs"] == {"y": [[-1200, 1250]]}
        shown = f"{text}\n0{mark}125{delimiter}1"
        assert send(server, shown, model="pair").json()["outputs"] == {"y": [[-1.2, 1.25], [-0.125, -1]]}


def test_only_commas_between_cells_show_that_a_point_is_decimal(server):
    assert send(server, "left,right side\n1.200,1.250", model="pair").json()["outputs"] == {"y": [[-1.2, -1.25]]}
    for model, text in (("single", "x\n1.200"), ("pair", 'left,right side\n1.200,"1,5"')):
        assert_error(send(server, text, model=model), 400, "decimal=,")


@pytest.mark.parametrize("delimiter", ",;")
@pytest.mark.parametrize(
    ("cell", "number"),
    [("1,200.50", 1200.5), ("1.200,50", 1200.5), ("1 200,5", 1200.5), ("1'200.5", 1200.5), ("1,20,000", 120_000)],
)
def test_the_advice_for_a_thousands_separator_works(server, delimiter, cell, number):
    text = f'left{delimiter}right side\n"{cell}"{delimiter}2'
    (advice,) = re.findall(r"decimal=.", send(server, text, model="pair").json()["error"])
    assert send(server, text, f"?{advice}", "pair").json()["outputs"] == {"y": [[-number, -2]]}


def invoke(server, model, text):
    return server.post(
        f"/invocations?model={model}", content=text, headers=dict.fromkeys(("content-type", "accept"), "text/csv")
    )


@pytest.mark.parametrize(
    ("model", "text", "reply"),
    [
        ("matrix", "1,2,3.125\n4,,6\n", "-1.0,-2.0,-3.125 -4.0,nan,-6.0"),
        ("matrix", "\ufeff0,1,2\r\n", "-0.0,-1.0,-2.0"),
        ("pair", "1.5;2\n", "-1.5,-2.0"),
        ("single", "1.125\n2", "-1.125 -2.0"),
        ("homes", "zip,1,3\nsize,2,4", "zip,2.0,3 size,4.0,4"),
        ("homes", "rooms,zip,size\n3,a,1", "code,area,beds a,2.0,3"),
        ("homes", "For sale,,\nzip,size,rooms\na,1,3", "code,area,beds a,2.0,3"),
        ("words", "good", "good"),
        ("words", ",Text\n0,good", "same good"),
    ],
)
def test_sagemakers_csv_needs_no_header(server, model, text, reply):
    answer = invoke(server, model, text)
    assert (answer.status_code, answer.text.split()) == (200, reply.split())


@pytest.mark.parametrize(
    ("model", "text", "cause"),
    [
        ("matrix", "a,b,c\n1,2,3", "no number to show that it is data"),
        ("matrix", "0,1,2\n1,2,3", "pandas"),
        ("matrix", "1,2\n1,2", "3 columns in order"),
        ("single", "1,5", "1 columns in order"),
        ("pair", "1,x\n1,2", 'row 0, column "right side"'),
        ("pair", "left,rite side\n1,2", 'did you mean "right side"'),
        ("words", "review\ngood", "begin with the header"),
        ("words", "good\ntext\nbad", "begin with the header"),
    ],
)
def test_a_header_and_data_are_never_confused(server, model, text, cause):
    assert_error(invoke(server, model, text), 400, cause)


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


@pytest.mark.slow
def test_a_long_files_decimal_mark_is_found_from_all_of_it(server, tmp_path):
    def scored(first, last, *options):
        (path := tmp_path / "a.csv").write_text(f"left;right side\n{first};1\n" + "1;1\n" * 17_000 + f"{last};1\n")
        done = run_cli("predict", "pair", path, "--url", server.url, *options)
        return done.stderr or [line.split(",")[0] for line in done.stdout.split()[1::17_001]]

    assert scored("1,250", "2,5") == ["-1.25", "-2.5"]
    assert re.search("row 17001, .* pass --decimal=. or --decimal=,$", scored("1", "1.250"))
    assert scored("1", "1.250", "--decimal=,") == ["-1.0", "-1250.0"]


ROWS = [{"id": 7, "zip": "01234", "size": 1.125, "rooms": 3}, {"id": 8, "zip": "Zürich", "size": 2, "rooms": 4}]
FILES = {
    "a b.CSV.GZ": gzip.compress("id,zip,size,rooms\n7,01234,1.125,3\n8,Zürich,2,4".encode()),
    "a.jsonl": "".join(json.dumps(row) + "\r\n\r\n" for row in ROWS).encode("utf-8-sig"),
    "a.json": json.dumps(ROWS, indent=1).encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", FILES)
def test_other_files_of_rows_are_scored(server, tmp_path, name):
    (path := tmp_path / name).write_bytes(FILES[name])
    done = run_cli("predict", "homes", path, "--keep", "id", "--url", server.url)
    assert done.stdout.split() == ["id,code,area,beds", "7,01234,2.25,3", "8,Zürich,4.0,4"], done.stderr


@pytest.mark.parametrize("texts", [[], ["cat", "rain"]])
def test_blank_lines_are_not_texts(server, tmp_path, texts):
    (path := tmp_path / "a.txt").write_bytes("".join(f"{text}\r\n \r\n\r\n" for text in texts).encode())
    done = run_cli("predict", "embed", path, "--url", server.url)
    assert done.stdout, done.stderr
    assert json.loads(done.stdout)["outputs"]["embedding"] == [
        pytest.approx(tasks.embedding(text), abs=1e-5) for text in texts
    ]


def test_opentelemetrys_variables_never_stop_the_base_install(tmp_path):
    env = {"OTEL_PROPAGATORS": "B3,tracecontext,nothing", "OTEL_TRACES_EXPORTER": "console"}
    with serving(models.save(models.scale(2), tmp_path / "m.onnx"), env=env) as server:
        assert server.outputs("m", [[1, 2]]) == {"y": [[2, 4]]}
        assert 'OTEL_PROPAGATORS: "nothing" is ignored' in server.log


def test_other_models_files_beside_a_graph_are_listed_and_change_nothing(tmp_path):
    for place in ("a.onnx", "b/1/model.onnx"):
        models.save(models.dense(), tmp_path / place)
    for folder in (tmp_path, tmp_path / "b/1"):
        for name in ("labels.txt", "config.json", "scaler.pkl", "a.joblib", "model.txt"):
            (folder / name).write_bytes(pickle.dumps(1) if name[-1] in "lb" else b'{"tree": 1}')
    with serving(tmp_path) as server:
        rows = server.get("/models").json()["models"]
    assert [(row["name"], row["state"]) for row in rows] == [("a", "ready"), ("b", "ready"), ("scaler", "failed")]
    assert ('"a.joblib" is not served' in rows[0]["warning"], "scaler.pkl" in rows[1]["warning"]) == (True, True)
