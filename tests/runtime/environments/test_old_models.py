"""Models from three years, in one server."""

import os
import shutil

import pytest

from modelpool.runtime import LoadError, load
from support.old_models import check_three_years, save_three_years
from support.programs import ROOT
from support.server import eventually, serving

OLD_PYTHON = ROOT / "build/python-3.10/bin"


@pytest.fixture(scope="module")
def years(tmp_path_factory):
    home = tmp_path_factory.mktemp("years") / "models"
    return home, save_three_years(home, OLD_PYTHON / "python")


def test_each_answer_is_that_of_the_environment_that_saved_it_and_needs_no_network_again(years):
    home, answers = years
    env = {"PATH": f"{OLD_PYTHON}{os.pathsep}{os.environ['PATH']}"}
    with serving(home, "--trust-models", "--strict-readiness", env=env) as server:
        eventually(lambda: server.get("/readyz").is_success, 240)
        check_three_years(server, answers)
        found = {name: server.meta(name)["environment"] for name in answers}
        assert server.log.count("installing an environment") == 3
    assert (found["forest-new"], found["forest-13"]) == (None, found["boosting"])
    assert [found[f"forest-{one}"]["packages"]["scikit-learn"] for one in (13, 15)] == ["1.3.2", "1.5.2"]
    assert (found["forest-13"]["from"], found["pricer"]["from"]) == ("model.joblib", "requirements.txt")
    assert (found["pricer"]["python"][:5], found["pricer"]["packages"]["numpy"]) == ("3.10.", "1.24.4")
    with serving(
        home, "--trust-models", "--max-scratch=1GB", env=env | {"UV_OFFLINE": "1", "UV_NO_CACHE": "1"}
    ) as server:
        check_three_years(server, answers)
        assert "installing" not in server.log


@pytest.mark.parametrize(("version", "remedy"), [("3.99.1", "uv python install 3.99"), ("3.8.18", "3.10 or later")])
def test_pickled_code_is_refused_without_its_python(years, tmp_path, version, remedy):
    described = shutil.copytree(years[0] / "pricer", tmp_path / "pricer") / "MLmodel"
    described.write_text(described.read_text().replace("python_version: 3.10", f"python_version: {version} #"))
    with pytest.raises(LoadError, match=f"pickled code runs only on Python.*{remedy}"):
        load(described.parent, trust=True)
