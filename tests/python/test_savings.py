import numpy as np
import pytest

from ucm._metrics import registry
from ucm._metrics.catalogue import Kind
from ucm._prefix.scheduler.prefill_speed import PrefillSpeed
from ucm._prefix.scheduler.savings import Savings


def test_loads_count_at_the_engines_speed_once_that_is_known():
    def cost(run):
        return 1e-4 * (len(run) + np.sum(np.array(run) + 0.5) / 8192)

    def counted():
        savings.count(speed)
        return registry.read(registry.series(Kind.COUNTER, "prefill_saved_seconds"), takes=True)[3]

    savings, speed = Savings(), PrefillSpeed()
    loads = [range(4096), range(20_000, 21_000)]
    counted()
    for each in loads:
        savings.add(each)
    assert counted() == [0]
    for start in range(0, 8192, 2048):
        chunk = range(start, start + 2048)
        speed.note_step([chunk], len(chunk), cost(chunk))
    assert counted() == [pytest.approx(sum(map(cost, loads)), rel=1e-3)]
    assert counted() == [0]
