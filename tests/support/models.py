"""Small ONNX models, each with one trait to test."""

from functools import cache

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper

ELEMENT_TYPES = {
    "float16": "float16",
    "bfloat16": "bfloat16",
    "float32": "float",
    "float64": "double",
    "bool": "bool",
    "string": "string",
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


def build(text, **weights):
    """A model from ONNX's text syntax, with arrays as its initializers. Its functions go in the domain `local`."""
    local = ', "local": 1' if "local." in text else ""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3{local}]> test {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    return model


def save(model, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, format="protobuf", **options)
    return path


def direct(model, inputs):
    """The engine's own answer."""
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = ort.InferenceSession(source)
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True))


def identity(dtype="float32", shape="[N, M]"):
    kind = ELEMENT_TYPES[dtype]
    return build(f"({kind}{shape} x) => ({kind}{shape} y) {{ y = Identity(x) }}")


def unary(operator, attributes=""):
    return build(f"(float[N, 3] x) => (float[?, ?] y) {{ y = {operator}{attributes}(x) }}")


def scale(factor):
    return build("(float[N, 2] x) => (float[N, 2] y) { y = Mul(x, k) }", k=np.float32(factor))


def dense(width=64, seed=0):
    weights = np.random.default_rng(seed).standard_normal((width, width), np.float32) / width
    return build(f"(float[N, {width}] x) => (float[N, {width}] y) {{ h = MatMul(x, w) y = Tanh(h) }}", w=weights)


def two_inputs():
    return build(
        "(float[N, 2] a, float[N, 2] b) => (float[N, 2] sum, float[N, 2] diff) {sum = Add(a, b) diff = Sub(a, b)}"
    )


def lookup():
    table = np.arange(40, dtype=np.float32).reshape(10, 4)
    return build("(int64[N] index) => (float[N, 4] y) { y = Gather(table, index) }", table=table)


def slow():
    """Takes as long as its input says: about a millisecond for each thousand steps."""
    return build("""(int64[N] steps) => (int64[N] y) {
        most = ReduceMax<keepdims = 0>(steps)
        zero = Sub(steps, steps)
        counted = Loop(most, "", zero) <body = step (int64 i, bool go, int64[N] before) => (bool on, int64[N] after) {
            on = Identity(go)
            one = Constant<value = int64 {1}>()
            after = Add(before, one)
        }>
        y = Min(counted, steps)
    }""")


@cache
def forest():
    from skl2onnx import to_onnx
    from sklearn.datasets import load_digits
    from sklearn.ensemble import RandomForestClassifier

    pixels, labels = load_digits(return_X_y=True)
    classifier = RandomForestClassifier(20, random_state=0).fit(pixels, labels)
    return to_onnx(classifier, pixels[:1].astype(np.float32), options={"zipmap": False})


@cache
def iris():
    """Exported with skl2onnx's defaults, so it ends in a ZipMap. Its labels are strings."""
    from skl2onnx import to_onnx
    from sklearn.datasets import load_iris
    from sklearn.linear_model import LogisticRegression

    data = load_iris()
    classifier = LogisticRegression(max_iter=500).fit(data.data, data.target_names[data.target])
    return to_onnx(classifier, data.data[:1].astype(np.float32))


def lopsided():
    """One heavy operator between light ones."""
    weights = np.random.default_rng(0).standard_normal((512, 512), np.float32)
    return build("(float[N, 512] x) => (float[N, 512] y) { a = Neg(x) heavy = MatMul(a, w) y = Abs(heavy) }", w=weights)


def hungry():
    """Its input says how many megabytes of scratch memory to use."""
    return build(
        """(int64[1] megabytes) => (float y) {
            size = Mul(megabytes, floats)
            ones = ConstantOfShape<value = float[1] {1}>(size)
            y = ReduceMax<keepdims = 0>(ones)
        }""",
        floats=np.int64([250_000]),
    )


def expanding():
    """Its input says how many floats to give."""
    return build("(int64[1] count) => (float[?] y) { y = Expand(third, count) }", third=np.float32([1 / 3]))


def by_target(declared="[3, N, 2]", rows="N"):
    """Its output is [3 targets, rows, 2]."""
    text = f"(float[{rows}, 2] x) => (float{declared} y, float[{rows}, 2] z) {{ y = Mul(k, x) z = Neg(x) }}"
    return build(text, k=np.float32([1, 10, 100]).reshape(3, 1, 1))


def fill_zoo(folder):
    """Saves a model of every trait."""
    named = {
        **{dtype: identity(dtype) for dtype in ELEMENT_TYPES},
        **{make.__name__: make() for make in (forest, iris, lookup, slow, dense, two_inputs, expanding)},
        "log": unary("Log"),
        "mixer": unary("Softmax", "<axis = 0>"),
        "scalar": identity(shape=""),
        "café au lait": scale(2),
        "frame": build(
            "(float[N, 1] age, string[N, 1] town) => (float[N, 1] a, string[N, 1] t) {a = Neg(age) t = Identity(town)}"
        ),
    }
    for name, model in named.items():
        save(model, folder / f"{name}.onnx")
    return folder
