import pytest

from support import exports


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """The same kind of network in every format, by suffix, all in one folder."""
    folder = tmp_path_factory.mktemp("engines")
    return {suffix: exports.dense(folder / f"{suffix[1:]}{suffix}") for suffix in (*exports.SUFFIXES, *exports.TABULAR)}
