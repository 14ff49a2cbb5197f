import gc
import os
import shutil

import numpy as np
import pytest
from onnx import numpy_helper

from modelpool.runtime import Tracer, load
from modelpool.runtime.system.cache import Cache
from support import models

INPUTS = {"x": np.ones((1, 64), np.float32)}


def check_answers(path, cache, model):
    with load(path, cache_dir=cache) as program:
        np.testing.assert_equal(program.predictor().run(INPUTS), models.direct(model, INPUTS))


def test_a_second_load_reuses_the_entry(tmp_path):
    path = models.save(models.dense(), tmp_path / "m.onnx")
    check_answers(path, tmp_path / "cache", models.dense())
    written = {file: file.stat().st_mtime_ns for file in tmp_path.glob("cache/*/*/*")}
    check_answers(shutil.copy(path, tmp_path / "copy.onnx"), tmp_path / "cache", models.dense())
    assert written
    assert written == {file: file.stat().st_mtime_ns for file in tmp_path.glob("cache/*/*/*")}


def test_external_weights_are_part_of_the_key(tmp_path):
    for seed in (1, 2):
        path = tmp_path / str(seed) / "m.onnx"
        models.save(models.dense(seed=seed), path, save_as_external_data=True, location="data")
        check_answers(path, tmp_path / "cache", models.dense(seed=seed))


@pytest.mark.parametrize("name", ["model.onnx", "weights", "checksum"])
@pytest.mark.parametrize("damage", [lambda data: data[:-8], lambda data: data[:20] + b"\xff" * 9 + data[29:]])
def test_a_damaged_entry_is_rebuilt(tmp_path, name, damage):
    path = models.save(models.dense(), tmp_path / "m.onnx")
    check_answers(path, tmp_path / "cache", models.dense())
    (file,) = tmp_path.glob(f"cache/*/*/{name}")
    file.write_bytes(damaged := damage(file.read_bytes()))
    check_answers(path, tmp_path / "cache", models.dense())
    assert file.read_bytes() != damaged


def test_a_cache_that_cant_be_written_only_warns(tmp_path, caplog):
    path = models.save(models.dense(), tmp_path / "m.onnx")
    check_answers(path, path / "not a folder", models.dense())
    assert "the load cache can't be used" in caplog.text


def test_a_model_outlives_its_deleted_cache(tmp_path):
    with load(models.save(models.dense(), tmp_path / "m.onnx"), cache_dir=tmp_path / "cache") as program:
        shutil.rmtree(tmp_path / "cache")
        np.testing.assert_equal(program.predictor().run(INPUTS, tracer=Tracer()), models.direct(models.dense(), INPUTS))


def test_the_oldest_unused_entry_makes_room(tmp_path):
    cache = Cache(tmp_path, max_bytes=3500)
    (tmp_path / "optimised/partial-dead").mkdir(parents=True)
    entries = []
    for age, letter in enumerate("abc"):
        entries.append(cache.entry(letter * 32, lambda folder: (folder / "file").write_bytes(bytes(1000))))
        os.utime(entries[-1].folder, (age, age))
    del entries[1:]
    gc.collect()
    cache.entry("d" * 32, lambda folder: (folder / "file").write_bytes(bytes(1000)))
    assert sorted(folder.name[0] for folder in tmp_path.glob("*/*")) == ["a", "c", "d"]


@pytest.mark.parametrize("isolate", [False, True])
def test_external_weights_inside_a_function_are_part_of_the_model(tmp_path, isolate):
    for factor in (1, 2):
        model = models.build("""(float[N, 64] x) => (float[N, 1] y) { y = local.Weigh(x) }
            <domain: "local", opset_import: ["": 21]>
            Weigh (x) => (y) { w = Constant<value = float {0}>() y = MatMul(x, w) }""")
        weights = numpy_helper.from_array(np.full((64, 1), factor, np.float32), "w")
        model.functions[0].node[0].attribute[0].t.CopyFrom(weights)
        options = {"save_as_external_data": True, "location": "data", "size_threshold": 0, "convert_attribute": True}
        path = models.save(model, tmp_path / str(factor) / "m.onnx", **options)
        with load(path, cache_dir=tmp_path / "cache", isolate=isolate) as program:
            assert program.predictor()(INPUTS["x"]).tolist() == [[64 * factor]]
