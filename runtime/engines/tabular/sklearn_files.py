"""Opens a saved estimator. A pickle gets here only with the user's consent."""

import sys
from pathlib import Path
from typing import Any

from modelpool.runtime.core.errors import NEEDS_TRUST, LoadError, quote
from modelpool.runtime.engines.contract import LoadOptions
from modelpool.runtime.engines.faults import loading
from modelpool.runtime.engines.tabular.files import is_pickle
from modelpool.runtime.engines.tabular.saved_by import saved_versions
from modelpool.runtime.engines.tabular.versions import check_pickled_by

_PACKAGES = {
    "imblearn": "imbalanced-learn",
    "category_encoders": "category-encoders",
    "feature_engine": "feature-engine",
}


def open_estimator(source: Path, options: LoadOptions) -> Any:
    if options.trust and options.home:  # where its owner's own modules may be
        sys.dont_write_bytecode = True
        sys.path += [str(options.home), str(options.home / "code")]
    with loading("scikit-learn"):
        for package, version in saved_versions(source).items():
            check_pickled_by(package, version)
        try:
            return _unpickle(source) if is_pickle(source) else _open_skops(source, options.trust)
        except ModuleNotFoundError as error:
            raise _missing_module((error.name or "").partition(".")[0]) from error
        except AttributeError as error:
            lookup = error.__context__ if isinstance(error.__context__, AttributeError) else error  # pickle rewords it
            if lookup.obj is not sys.modules["__main__"]:
                raise
            raise LoadError(
                f"it uses {quote(lookup.name)}, which was defined in the script or notebook that saved it (__main__); "
                f"move {quote(lookup.name)} to a module, such as steps.py, import it from there, save the model again, "
                "and put that module's file beside the model"
            ) from error


def _unpickle(source: Path) -> Any:
    import joblib

    return joblib.load(source)


def _open_skops(source: Path, trust: bool) -> Any:
    import skops.io

    if (untrusted := skops.io.get_untrusted_types(file=source)) and not trust:
        raise LoadError(f"it holds types that skops doesn't trust, {quote(untrusted)}, so it {NEEDS_TRUST}")
    return skops.io.load(source, trusted=untrusted)


def _missing_module(name: str) -> LoadError:
    return LoadError(
        f"it needs the module {quote(name)}: add {_PACKAGES.get(name, name)} to its requirements.txt "
        "(NAME.requirements.txt beside a lone file) or, if the module is your own, put its file beside the model"
    )
