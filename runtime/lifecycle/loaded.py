"""A version in memory: what answers its requests, and the pools behind that, which hold its memory."""

from collections.abc import Callable, Sequence
from typing import Any

from modelpool.runtime.batching.collator import count_rows
from modelpool.runtime.batching.pool import Pool
from modelpool.runtime.core.errors import InvalidInputError, quote
from modelpool.runtime.core.servable import Limits, Servable, ServableHandle
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.runtime.core.stats import RunStats
from modelpool.runtime.core.tracing import Operator
from modelpool.runtime.engines.contract import Environment
from modelpool.runtime.pipeline.composite import Composite
from modelpool.runtime.pipeline.pipeline import Pipeline
from modelpool.runtime.sources.layout import StoredVersion


class LoadedVersion(ServableHandle):
    """Only the event loop's thread calls it, except where a method says that it blocks."""

    def __init__(
        self,
        stored: StoredVersion,
        servable: Servable,
        limits: Limits,
        pools: Sequence[Pool],
        environment: Environment | None = None,
    ) -> None:
        """The model's pool comes first, and then the handler's. A pipeline has none."""
        super().__init__(stored.name, str(stored.number), servable, limits)
        self.stored, self.pools, self.environment = stored, pools, environment
        self.differences: str | None = None
        """How it breaks the callers of the version that it followed."""
        self._pipeline = servable if isinstance(servable, Pipeline) else None
        self._composite = servable if isinstance(servable, Composite) else None
        self.stats: RunStats = (self._pipeline or pools[0]).stats
        self.max_batch = pools[0].max_batch if stored.manifest.kind == "model" else 1

    @property
    def warning(self) -> str | None:
        return self.differences or self.info.warning or self.stored.manifest.warning

    @property
    def depth(self) -> int:
        """How many requests are waiting."""
        return max(part.depth for part in (self._composite, *self.pools[:1]) if part)

    @property
    def live_error(self) -> float | None:
        return self.pools[0].live_error if self.pools else None

    @property
    def last_run(self) -> float:
        """When a run last ended, or 0 if there has been none since the last shrink."""
        return max((pool.last_run for pool in self.pools), default=0)

    def check_room(self) -> None:
        """Raises OverloadedError if a request would be refused, so that its body need not be read."""
        if self._composite and not (self._composite.is_idle and self.pools):
            self.limits.check_queue(self._composite.depth)
        else:
            self.pools[0].check_room()

    def problem(self) -> str | None:
        """Why it can't answer now, although it has loaded."""
        return self._pipeline.problem() if self._pipeline else None

    def rows_first(self, method: str, inputs: Values, outputs: Values) -> Values:
        """A request's outputs with its rows on their first axis. Raises if that can't be done."""
        if method != self.info.default.name or not (self._composite or self.info.default.is_open_ended):
            return self.pools[0].rows_first(method, outputs, count_rows(inputs))
        rows = count_rows({name: one for name, one in inputs.items() if getattr(one, "shape", None)})
        for name, value in outputs.items() if rows else ():
            if (len(value),) != (rows,) if isinstance(value, list) else getattr(value, "shape", ())[:1] != (rows,):
                raise InvalidInputError(
                    f'output {quote(name)} doesn\'t have a value for each row, so send "inputs" in place of a table'
                )
        return outputs

    async def plan(self, method: MethodSpec) -> list[Operator]:
        if self._pipeline:
            steps = self._pipeline.describe_steps()
            return [Operator("Step", one["name"], [*one["outputs"].values()], metadata=one) for one in steps]
        pool = self.pools[0]
        return await pool.plan(pool.info.methods.get(method.name, pool.info.bare))

    def describe(self) -> dict[str, Any]:
        """How it is run and was loaded, as the metadata's `pool`, `load`, `environment` and `steps`."""
        counts = {"queued": self.depth, "runs": self.stats.batch_size.count, "largest_batch": self.stats.largest_batch}
        counts["sessions"] = self.sessions
        if self._pipeline:
            pool = counts | {"batching_reason": "each step is batched by its own model"}
            return {"pool": pool, "load": {}, "steps": self._pipeline.describe_steps()}
        pool, load = self.pools[0].describe()
        own = self.environment
        environment = own and {"python": own.python, "packages": own.packages, "from": own.origin}
        return {"pool": pool | counts, "load": load, "environment": environment}

    def memory(self) -> dict[str, int | None]:
        """It blocks."""
        program = self.pools[0].program if self.pools else None
        return {
            "weights_bytes": program.weight_bytes if program else 0,
            "scratch_bytes": program.scratch_bytes() if program else None,
        }

    def shrinkers(self) -> list[Callable[[], None]]:
        """Gives up the idle clones, and returns the blocking rest of a shrink, for another thread to call."""
        return [pool.shrinker() for pool in self.pools]
