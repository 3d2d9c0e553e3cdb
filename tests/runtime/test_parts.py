import numpy as np

import dunnock as dn
from dunnock.runtime import function


def part_sizes(net, x):
    model = dn.Model(net, dn.Input(x.shape[1]))
    return [len(part) for part in model.internals.inference.batch.in_parts(x)]


def test_values_that_stay_in_registers_do_not_shrink_a_part(monkeypatch):
    def chain(x):
        for _ in range(20):
            x = x * x + 0.1
        return x

    monkeypatch.setattr(function, "_CHUNK_ELEMENTS", 2000)
    x = np.zeros((100, 32), np.float32)
    assert part_sizes(chain, x) == part_sizes(dn.square, x) == [30, 30, 30, 10]


def test_a_part_has_a_sample_for_each_thread(monkeypatch):
    monkeypatch.setattr(function, "_CHUNK_ELEMENTS", 1)
    dn.set_threads(3)
    assert part_sizes(dn.square, np.zeros((7, 32), np.float32)) == [3, 3, 1]
