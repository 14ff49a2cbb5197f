"""A lone job gets the idle CPUs, and gives the habit up while others want them."""

import asyncio
from contextlib import closing
from time import perf_counter

import numpy as np

from modelpool.runtime.batching.scheduler import Scheduler
from modelpool.runtime.batching.warmup import warm_up
from modelpool.runtime.core.job import AwaitedJob
from modelpool.runtime.core.settings import ModelSettings
from modelpool.runtime.engines.contract import LoadOptions
from modelpool.runtime.sources.manifest import read_lone_file
from modelpool.runtime.system.cache import Cache
from support import models


def test_a_lone_job_takes_both_cpus_unless_another_has_lately_waited(tmp_path):
    now, inputs = [0.0], {"x": np.ones((1, 1024), np.float32)}
    manifest = read_lone_file(models.save(model := models.dense(1024), tmp_path / "m.onnx"))

    async def leaves_a_cpu(count):
        jobs = [AwaitedJob("forward", inputs, ("y",), perf_counter() + 60) for _ in range(count)]
        for job in jobs:
            pool.submit(job)
        is_one_free = scheduler._free == 1
        for job in jobs:
            np.testing.assert_allclose((await job.answer)["y"], models.direct(model, inputs)["y"], atol=1e-6)
        return is_one_free

    async def scene():
        assert not await leaves_a_cpu(1)
        await leaves_a_cpu(2)
        assert await leaves_a_cpu(1)
        now[0] += 3
        assert not await leaves_a_cpu(1)

    with closing(scheduler := Scheduler(2, lambda: now[0])):
        options = LoadOptions(cache=Cache(tmp_path / "cache"))
        with closing(pool := warm_up(manifest, ModelSettings(batching="off"), scheduler, options)):
            pool._inline.max_bytes = -1  # on a fast machine it would run on the event loop
            pool.widen(2)
            asyncio.run(scene())
