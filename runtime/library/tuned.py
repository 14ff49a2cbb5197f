"""A tuned choice holds only for the model and the CPUs that it was measured on."""

from modelpool.runtime.core.errors import quote
from modelpool.runtime.core.settings import TUNABLE, ModelSettings
from modelpool.runtime.engines import ENGINES
from modelpool.runtime.sources.manifest import Manifest
from modelpool.runtime.system.fingerprint import cpu_identity, digest


def identity(manifest: Manifest, cpus: int) -> dict[str, str | int]:
    return {"model": digest([manifest.main, *manifest.companions]), "cpu": cpu_identity(), "cpus": cpus}


def apply_tuning(options: ModelSettings, manifest: Manifest, cpus: int) -> tuple[ModelSettings, str | None]:
    """The options to load with, and why the tuned choice is left out of them, if it is."""
    if (tuned := options.tuned) is None:
        return options, None
    try:
        here = identity(manifest, cpus)
    except OSError:  # loading it will say why
        return options, "its files can't be read"
    if tuned.model != here["model"]:
        return options, "it was tuned for another model"
    if (tuned.cpu, tuned.cpus) != (here["cpu"], cpus):
        return (
            options,
            f"it was tuned for {tuned.cpus} of the CPU {quote(tuned.cpu)}, not {cpus} of {quote(here['cpu'])}",
        )
    if tuned.engine and not (tuned.engine in ENGINES and ENGINES[tuned.engine].is_installed()):
        return options, f"it was tuned for {quote(tuned.engine)}, which is not installed"
    return options.model_copy(update=tuned.model_dump(include=set(TUNABLE), exclude_none=True)), None
