"""One onert session. Run as a program, it makes the two runs of a trace, which onert writes only as a process exits."""

import pickle
import sys
from collections.abc import Sequence

from onert import infer
from onert.native.libnnfw_api_pybind import prepare_config

from modelpool.runtime.core.specs import Array


class Session:
    """Wraps the native session, since onert's own wrapper sets a wrong rank when a shape changes."""

    def __init__(self, path: str) -> None:
        self._native = infer.session(path).session
        self._shapes: list[tuple[int, ...]] | None = None

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        native, shapes = self._native, [array.shape for array in arrays]
        if shapes != self._shapes:
            for index, shape in enumerate(shapes):
                info = native.input_tensorinfo(index)
                info.dims = list(shape)
                native.set_input_tensorinfo(index, info)
            if self._shapes is None:
                native.set_prepare_config(prepare_config.ENABLE_INTERNAL_OUTPUT_ALLOC)
                native.prepare()
            self._shapes = shapes
        for index, array in enumerate(arrays):
            native.set_input(index, array)
        native.run()
        return [native.get_output(index).copy() for index in range(native.output_size())]


if __name__ == "__main__":
    session, inputs = Session(sys.argv[1]), pickle.load(sys.stdin.buffer)
    session.run(inputs)
    session.run(inputs)
