"""Opens a saved estimator. A pickle gets here only with the user's consent."""

import sys
import warnings
from pathlib import Path
from typing import Any

from modelpool.runtime.engines.contract import LoadOptions
from modelpool.runtime.engines.faults import loading
from modelpool.runtime.engines.tabular.files import is_pickle
from modelpool.runtime.errors import LoadError, missing_extra, quote

_PACKAGES = {
    "imblearn": "imbalanced-learn",
    "category_encoders": "category-encoders",
    "feature_engine": "feature-engine",
}


def open_estimator(source: Path, options: LoadOptions) -> tuple[Any, str | None]:
    """Also gives the version of scikit-learn that saved it, if that is another."""
    if options.trust and options.home:  # where its owner's own modules may be
        sys.dont_write_bytecode = True
        sys.path += [str(options.home), str(options.home / "code")]
    with loading("scikit-learn"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            estimator = _unpickle(source) if is_pickle(source) else _open_skops(source, options.trust)
        except ModuleNotFoundError as error:
            raise _missing_module((error.name or "").partition(".")[0]) from error
        except AttributeError as error:
            if "__main__" not in str(error):
                raise
            raise LoadError(
                f"it uses code from the script that saved it ({str(error).partition(' on <')[0]}); "
                "move that code to a module beside the model, import it from there, and save the model again"
            ) from error
    return estimator, next(
        filter(None, (getattr(one.message, "original_sklearn_version", None) for one in caught)), None
    )


def _unpickle(source: Path) -> Any:
    import joblib

    return joblib.load(source)


def _open_skops(source: Path, trust: bool) -> Any:
    import skops.io

    if (untrusted := skops.io.get_untrusted_types(file=source)) and not trust:
        raise LoadError(
            f"it holds types that skops doesn't trust, {quote(untrusted)}, so it needs your consent (`trust`)"
        )
    return skops.io.load(source, trusted=untrusted)


def _missing_module(name: str) -> LoadError:
    if name in ("xgboost", "lightgbm"):
        return LoadError(f"it uses the module {quote(name)}, and so {missing_extra(name)}")
    return LoadError(
        f"it needs the module {quote(name)}: run pip install {_PACKAGES.get(name, name)} "
        "or, if the module is your own, put its file beside the model"
    )
