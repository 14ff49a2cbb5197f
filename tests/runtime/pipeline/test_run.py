"""How a step appears in a trace."""

from types import SimpleNamespace

import pytest

from modelpool.runtime.pipeline.run import span_of


@pytest.mark.parametrize(("warm_ups", "waited"), [(None, 10), ([(0, 7)], 4), ([(2, 5), (4, 6), (11, 15)], 6)])
def test_a_wait_leaves_out_the_tracing_of_other_steps(warm_ups, waited):
    job = SimpleNamespace(queued_at=1, started_at=11, ended_at=16, profile=None, warm_ups=warm_ups)
    assert span_of("step", job, ()).queued_us == waited * 1e6
