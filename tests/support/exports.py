"""A dense network in each engine's format, and each engine called directly."""

from itertools import pairwise

import numpy as np

from support import models

SUFFIXES = (".onnx", ".pte", ".json", ".pdmodel", ".circle", ".tflite", ".xml", ".pt2")
TABULAR = (".skops", ".joblib", ".ubj", ".txt", ".cbm")
MOST_ROWS = 64


def torch_network(widths):
    import torch

    torch.manual_seed(0)
    layers = [layer for pair in pairwise(widths) for layer in (torch.nn.Linear(*pair), torch.nn.ReLU())]
    return torch.nn.Sequential(*layers[:-1]).eval()


def exported(module, *arguments, free_rows=True):
    import torch

    rows = {0: torch.export.Dim("rows", min=1, max=MOST_ROWS)}
    shapes = (rows, *[None] * (len(arguments) - 1)) if free_rows else None
    return torch.export.export(module, arguments, dynamic_shapes=shapes)


def save_pte(path, methods, delegated=("forward",)):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    partitioners = {name: [XnnpackPartitioner()] if name in delegated else [] for name in methods}
    path.write_bytes(to_edge_transform_and_lower(methods, partitioner=partitioners).to_executorch().buffer)
    return path


def dense(path, widths=(16, 32, 4)):
    writers = {
        ".onnx": _onnx,
        ".pte": _torch,
        ".pt2": _torch,
        ".json": _paddle,
        ".pdmodel": _old_paddle,
        ".xml": _openvino,
        **dict.fromkeys(TABULAR, _tabular),
    }
    writers.get(path.suffix, _circle)(path, widths)
    return path


def _tabular(path, widths):
    import catboost
    import joblib
    import lightgbm
    import skops.io
    import xgboost
    from sklearn.linear_model import Ridge

    rows = np.random.default_rng(0).standard_normal((200, widths[0]))
    targets = rows[:, : widths[-1]]
    if path.suffix == ".txt":
        lightgbm.LGBMRegressor(n_estimators=5, verbose=-1).fit(rows, targets[:, 0]).booster_.save_model(path)
    elif path.suffix == ".cbm":
        model = catboost.CatBoostRegressor(5, verbose=False, allow_writing_files=False)
        model.fit(rows, targets[:, 0]).save_model(path)
    elif path.suffix == ".ubj":
        xgboost.XGBRegressor(n_estimators=5).fit(rows, targets).save_model(path)
    else:
        (skops.io if path.suffix == ".skops" else joblib).dump(Ridge().fit(rows, targets), path)


def _direct_tabular(path):
    import catboost
    import joblib
    import lightgbm
    import skops.io
    import xgboost

    if path.suffix == ".cbm":
        return catboost.CatBoostRegressor().load_model(path).predict
    if path.suffix == ".ubj":
        return xgboost.Booster(model_file=path).inplace_predict
    opener = {".txt": lambda path: lightgbm.Booster(model_file=path), ".skops": skops.io.load, ".joblib": joblib.load}
    return opener[path.suffix](path).predict


def _onnx(path, widths):
    random = np.random.default_rng(0)
    weights = {
        f"w{n}": random.standard_normal(pair, np.float32) / pair[0] ** 0.5 for n, pair in enumerate(pairwise(widths))
    }
    steps = " ".join(f"m{n} = MatMul(h{n}, w{n}) h{n + 1} = Relu(m{n})" for n in range(len(weights)))
    body = f"h0 = Identity(x) {steps} y = Neg(m{len(weights) - 1})"
    models.save(models.build(f"(float[N, {widths[0]}] x) => (float[N, {widths[-1]}] y) {{ {body} }}", **weights), path)


def _openvino(path, widths):
    import openvino

    _onnx(source := path.with_suffix(".source"), widths)
    openvino.save_model(openvino.Core().read_model(source.read_bytes()), path, compress_to_fp16=False)
    source.unlink()


def _torch(path, widths):
    import torch

    program = exported(torch_network(widths), torch.ones(2, widths[0]))
    if path.suffix == ".pte":
        save_pte(path, {"forward": program})
    else:
        torch.export.save(program, path)


def _paddle(path, widths):
    import paddle

    paddle.seed(0)
    layers = [layer for pair in pairwise(widths) for layer in (paddle.nn.Linear(*pair), paddle.nn.ReLU())]
    network = paddle.nn.Sequential(paddle.nn.BatchNorm1D(widths[0]), *layers[:-1])
    network.eval()
    paddle.jit.save(network, str(path.with_suffix("")), [paddle.static.InputSpec([None, widths[0]], "float32", "x")])


def _old_paddle(path, widths):
    import paddle

    with paddle.pir_utils.OldIrGuard():
        main, start = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, start):
            x = y = paddle.static.data("x", [None, widths[0]])
            for width in widths[1:]:
                y = paddle.static.nn.fc(y, width, activation="tanh")
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(start)
        paddle.static.save_inference_model(str(path.with_suffix("")), [x], [y], executor, program=main)


def _circle(path, widths):
    from support import circle

    circle.dense(path, widths)


def direct(path):
    """A function from one array to the first output, on one thread, with nothing of modelpool's in between."""
    if path.suffix in TABULAR:
        return _direct_tabular(path)
    if path.suffix == ".onnx":
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        session = ort.InferenceSession(path, options)
        return lambda x: session.run(None, {session.get_inputs()[0].name: x})[0]
    if path.suffix == ".xml":
        import openvino

        config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
        compiled = openvino.Core().compile_model(path, "CPU", config)
        return lambda x: compiled(x)[0]
    if path.suffix in (".circle", ".tflite"):
        from onert import infer

        sessions = {}

        def run(x):
            if x.shape not in sessions:  # a session fails when its input's shape changes
                sessions[x.shape] = infer.session(str(path))
            return sessions[x.shape].infer([x])[0].copy()

        return run
    return _direct_torch(path) if path.suffix in (".pte", ".pt2") else _direct_paddle(path)


def _direct_torch(path):
    import torch

    torch.set_num_threads(1)
    if path.suffix == ".pt2":
        module = torch.export.load(path).module()
        return torch.inference_mode()(lambda x: module(torch.from_numpy(x)).numpy())
    from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
    from executorch.runtime import Runtime

    _unsafe_reset_threadpool(1)
    program = Runtime.get().load_program(path)
    return lambda x: program.load_method("forward").execute([torch.from_numpy(x)])[0].numpy()


def _direct_paddle(path):
    from paddle import inference

    config = inference.Config(str(path), str(path.with_suffix(".pdiparams")))
    config.disable_glog_info()
    predictor = inference.create_predictor(config)

    def run(x):
        predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(x)
        predictor.run()
        return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()

    return run
