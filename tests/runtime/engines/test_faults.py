"""A load that lacks memory, descriptors or storage is told from one whose files are wrong."""

import errno
import subprocess
import sys

import pytest

from modelpool.runtime.core.errors import LoadError, TemporaryLoadError, TooLargeError
from modelpool.runtime.engines.faults import loading, running
from modelpool.runtime.engines.onnx.graph import one_operator_model

WITH_NO_DESCRIPTORS = """
import pathlib, resource, sys
from modelpool.runtime.engines.contract import LoadOptions
from modelpool.runtime.engines.onnx.faults import load_error
from modelpool.runtime.engines.onnx.sessions import open_session
resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
try:
    open_session(pathlib.Path(sys.argv[1]), LoadOptions(), optimised=False)
except Exception as error:
    print(type(load_error(error)).__name__)
"""


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (MemoryError(), TemporaryLoadError),
        (OSError(errno.EIO, "Input/output error"), TemporaryLoadError),
        (RuntimeError("std::bad_alloc"), TemporaryLoadError),
        (RuntimeError("open failed: Too many open files"), TemporaryLoadError),
        (OSError(errno.ENOENT, "No such file or directory", "out of memory.bin"), LoadError),
        (RuntimeError("system error number 240"), LoadError),
        (ValueError("bad magic number"), LoadError),
    ],
)
def test_only_a_shortage_is_temporary(error, kind):
    with pytest.raises(LoadError) as caught, loading("outer"), loading("inner"):
        raise error
    assert type(caught.value) is kind


def test_a_run_that_lacks_memory_is_temporary_only_during_a_load():
    with pytest.raises(TooLargeError), running():
        raise MemoryError
    with pytest.raises(TemporaryLoadError), loading("it"), running():
        raise MemoryError


def test_onnx_runtime_with_no_file_descriptors(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(one_operator_model())
    done = subprocess.run([sys.executable, "-c", WITH_NO_DESCRIPTORS, path], capture_output=True, text=True, check=True)
    assert done.stdout == "TemporaryLoadError\n"
