"""Every served model, by name."""

import asyncio
from collections.abc import Sequence

from modelpool.runtime.errors import InvalidInputError, LoadError, NotFoundError, NotReadyError, quote, unknown
from modelpool.runtime.options import PoolOptions
from modelpool.runtime.repository.deployment import Deployment
from modelpool.runtime.repository.loader import Loader
from modelpool.runtime.repository.model import ServedModel, VersionStatus
from modelpool.runtime.repository.scanner import Scanner
from modelpool.runtime.repository.sources import Source, normal_name


class Repository:
    """Only the event loop's thread calls it, once it is made. Whoever calls `start` calls `close`."""

    def __init__(self, sources: Sequence[Source], defaults: PoolOptions, loader: Loader, default_model: str | None):
        self._scanner = Scanner(sources, defaults)
        self._loader = loader
        self._default_model = default_model and normal_name(default_model)
        self.models = {name: ServedModel(name, listing, loader) for name, listing in self._scanner.scan().items()}
        self.started = False
        if self._default_model and self.models and self._default_model not in self.models:
            raise LoadError(f"--default-model: {unknown('model', self._default_model, self.models)}")

    async def start(self) -> None:
        """Load every model. Raises if one that was named directly won't load."""
        for model in sorted(self.models.values(), key=lambda model: not model.listing.required):
            await model.sync()
            if model.listing.required and (status := model.status()[0]).state == "failed":
                raise LoadError(status.error)
        self.started = True

    async def close(self) -> None:
        await asyncio.gather(*(model.unload() for model in self.models.values()))
        self._loader.close()

    def model(self, name: str | None) -> ServedModel:
        if name is None:
            name = self._default_model or self._only_name()
        if model := self.models.get(name) or self.models.get(normal_name(name)):
            return model
        raise NotFoundError(unknown("model", name, self.models))

    def deployments(self) -> list[Deployment]:
        return [deployment for model in self.models.values() for deployment in model.serving.values()]

    def status(self) -> list[VersionStatus]:
        return [row for name in sorted(self.models) for row in self.models[name].status()]

    def check_ready(self, strict: bool) -> None:
        """Ready means that some model can answer; `strict`, that every one can."""
        if not self.started:
            raise NotReadyError("models are still loading")
        rows = [model.status()[0] for model in self.models.values()]
        failed = [row.name for row in rows if row.state == "failed"]
        if not any(row.state in ("ready", "unloaded") for row in rows):
            raise NotReadyError("no model has loaded; see /models")
        if strict and failed:
            raise NotReadyError(f"these models failed to load: {quote(failed)}")

    def _only_name(self) -> str:
        if len(self.models) == 1:
            return next(iter(self.models))
        if not self.models:
            raise NotReadyError("no model is being served")
        raise InvalidInputError(f'several models are served, so "model" must name one of {quote(sorted(self.models))}')
