import warnings

import numpy as np
import onnx
import pytest
from skl2onnx import to_onnx
from sklearn.linear_model import LinearRegression, LogisticRegression, SGDClassifier
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from modelpool.runtime.core.errors import ConflictError, InvalidInputError
from support import models
from support.training import fine_tune, held_out

X = np.random.default_rng(0).standard_normal((400, 5), np.float32)
HELD_OUT = held_out(len(X))
TOWNS = np.array(["Århus", "Bern", "Cork"])
W = np.random.default_rng(1).standard_normal((5, 5), np.float32)


def exported(estimator, answers, path, **options):
    with warnings.catch_warnings(action="ignore"):
        return models.save(to_onnx(estimator.fit(X, answers), X[:1], options=options or None), path)


def small(kind, **options):
    return kind(hidden_layer_sizes=(16,), max_iter=20, random_state=0, **options)


@pytest.mark.parametrize(
    ("estimator", "rule", "zipmap"),
    [
        (small(MLPClassifier), lambda x: TOWNS[x[:, :3].argmax(1)], True),
        (small(MLPClassifier, activation="logistic"), lambda x: 10 * x[:, :3].argmax(1), False),
        (small(MLPClassifier, activation="tanh"), lambda x: np.where(x[:, 0] > 0, 7, -1), True),
        (small(MLPClassifier), lambda x: (x[:, :2] > 0).astype(int), False),
        (make_pipeline(StandardScaler(), LogisticRegression()), lambda x: TOWNS[x[:, :3].argmax(1)], True),
        (LogisticRegression(), lambda x: (x[:, 0] > 0).astype(int), True),
        (SGDClassifier(random_state=0), lambda x: (x[:, 0] > 0).astype(int), False),
    ],
    ids=["strings", "no zipmap", "binary", "multi-label", "logistic", "binary logistic", "hinge"],
)
def test_a_classifier_learns_the_opposite_rule(tmp_path, estimator, rule, zipmap):
    path, labels = exported(estimator, rule(X), tmp_path / "model.onnx", zipmap=zipmap), rule(-X)
    trained, report = fine_tune(path, {"X": X, "labels": labels}, learning_rate=0.05)
    for file, scores in (path, report.before), (trained, report.after):
        answers = next(iter(models.direct(file, {"X": X[HELD_OUT]}).values()))
        assert (answers == labels[HELD_OUT]).reshape(len(HELD_OUT), -1).all(1).mean() == scores.accuracy
    assert report.before.accuracy < 0.5 < 0.75 < report.after.accuracy
    before, after = onnx.load(path).graph, onnx.load(trained).graph
    assert (before.input, before.output) == (after.input, after.output)


@pytest.mark.parametrize("columns", [1, 2])
@pytest.mark.parametrize("estimator", [small(MLPRegressor), LinearRegression()], ids=["mlp", "linear"])
def test_a_regressor_learns(tmp_path, estimator, columns):
    targets = (X @ W[:, :columns]).squeeze()
    path = exported(estimator, -targets, tmp_path / "model.onnx")
    trained, report = fine_tune(path, {"X": X, "targets": targets}, learning_rate=0.05, optimizer="sgd")
    errors = models.direct(trained, {"X": X[HELD_OUT]})["variable"].ravel() - targets[HELD_OUT].ravel()
    assert report.after.loss == pytest.approx(np.mean(errors**2), rel=1e-2, abs=1e-9)
    assert report.after.loss < report.before.loss / 5


def shared_weights(rows="N"):
    kind, body = f"float[{rows}, 5]", "a = MatMul(X, w) h = Sin(a) y = MatMul(h, w)"
    return models.build(f"({kind} X) => ({kind} y, {kind} h) {{ {body} }}", w=W)


@pytest.mark.parametrize("rows", ["N", 1, 7])
def test_the_trunk_keeps_a_weight_that_it_shares_with_the_tail(tmp_path, rows):
    path, targets = models.save(shared_weights(rows), tmp_path / "model.onnx"), np.sin(X @ W)
    once, _ = fine_tune(path, {"X": X, "targets": targets}, epochs=1)
    twice, _ = fine_tune(once, {"X": X, "targets": targets}, learning_rate=0.05)
    onnx.checker.check_model(twice)
    some = {"X": X[: 3 if rows == "N" else rows]}
    before, after = models.direct(path, some), models.direct(twice, some)
    np.testing.assert_equal(after["h"], before["h"])
    np.testing.assert_allclose(after["y"], before["h"], atol=0.02)


def test_a_seed_decides_the_result_and_the_best_epoch_is_kept(tmp_path):
    path, noise = models.save(models.dense(5), tmp_path / "model.onnx"), {"x": X, "targets": X[::-1] + X / 4}
    files = [fine_tune(path, noise, seed=seed)[0].read_bytes() for seed in (1, 1, 2)]
    assert files[0] == files[1] != files[2]
    _, report = fine_tune(path, noise, learning_rate=0.02)
    assert report.best_epoch < len(report.epochs) < 100
    assert report.after.loss == min(epoch.held_out_loss for epoch in report.epochs)


LABELS = TOWNS[X[:, :3].argmax(1)]


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"labels": np.char.upper(LABELS)}, {}, 'unknown label "[A-ZÅ]+"; did you mean'),
        ({"labels": np.arange(400)}, {}, 'unknown label 0; the model.s classes are ."Bern"'),
        ({"labels": LABELS[1:]}, {}, '"X" has 400 rows, but "labels" has 399'),
        ({"labels": LABELS, "X": np.where(X[9, 2] == X, np.nan, X)}, {}, "not finite, nan, in row 9"),
        ({"labels": LABELS, "X": X[:, 1:]}, {}, r"expected shape \[-1, 5\]"),
        ({"labels": LABELS[:1], "X": X[:1]}, {}, "2 rows or more"),
        ({"Labels": LABELS}, {}, 'did you mean "labels"'),
        ({}, {}, 'either "labels"'),
        ({"targets": X[:, :3]}, {}, "is a classifier"),
        ({"labels": LABELS}, {"layers": 3}, "only 2 can be trained: training reaches the model's inputs"),
        ({"labels": LABELS}, {"learning_rate": 1e6}, "diverged"),
        ({"labels": LABELS}, {"learning_rate": 1e30, "layers": 2, "optimizer": "sgd"}, "diverged, from .* to nan"),
    ],
)
def test_bad_data_is_named(tmp_path, arrays, options, message):
    path = exported(small(MLPClassifier), LABELS, tmp_path / "model.onnx")
    with pytest.raises(InvalidInputError, match=message):
        fine_tune(path, {"X": X, **arrays}, **options)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Sin(X)", "stops at operator 0, Sin"),
        ("a = MatMul(X, w) b = Sin(a) y = Add(a, b)", "no dense layer that can be trained"),
        ("a = MatMul(X, w) y = Softmax<axis = 0>(a)", "mix rows"),
    ],
)
def test_a_model_that_would_train_wrongly_is_refused(tmp_path, body, message):
    path = models.save(models.build(f"(float[N, 5] X) => (float[N, 5] y) {{ {body} }}", w=W), tmp_path / "model.onnx")
    with pytest.raises(ConflictError, match=message):
        fine_tune(path, {"X": X, "targets": X})


def test_one_of_two_heads_must_be_named(tmp_path):
    text = "(float[N, 5] X) => (float[N, 5] a, float[N, 5] b) { a = MatMul(X, w) b = MatMul(X, v) }"
    path = models.save(models.build(text, w=W, v=-W), tmp_path / "model.onnx")
    with pytest.raises(InvalidInputError, match="several outputs"):
        fine_tune(path, {"X": X, "targets": X})
    outputs = models.direct(fine_tune(path, {"X": X, "targets": X}, output="b", learning_rate=0.05)[0], {"X": X})
    np.testing.assert_equal(outputs["a"], models.direct(path, {"X": X})["a"])
    np.testing.assert_allclose(outputs["b"], X, atol=0.05)


def test_probabilities_are_never_taken_for_logits(tmp_path):
    def ending_in(last):
        text = f"(float[N, 5] X) => (float[N, 1] y) {{ a = MatMul(X, w) p = Sigmoid(a) y = {last} }}"
        return models.save(models.build(text, w=W[:, :1], k=np.float32(0.01)), tmp_path / "model.onnx")

    data = {"X": X, "labels": X @ W[:, 0] > 0}
    assert fine_tune(ending_in("Clip(p, k)"), data, epochs=1)[1].before.accuracy == 1
    with pytest.raises(InvalidInputError, match="neither logits nor plain probabilities"):
        fine_tune(ending_in("Div(p, k)"), data)
