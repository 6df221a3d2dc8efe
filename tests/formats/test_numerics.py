from random import Random

import numpy as np
import pytest

from lstmext.formats.trace.numerics import among, random_normal, unique


@pytest.mark.parametrize("shape", [(0,), (1,), (40,), (5, 6)])
def test_sets_of_ids_are_as_in_numpy(shape):
    ids, others = np.random.default_rng(0).integers(-9, 9, (2, *shape)) << 32
    np.testing.assert_array_equal(unique(ids), np.unique(ids), strict=True)
    for part in (others, others.ravel().tolist()[:3], []):
        np.testing.assert_array_equal(among(ids, part), np.isin(ids, part), strict=True)


def test_random_values_are_normal():
    values = random_normal(Random(0), 100, 400)
    np.testing.assert_allclose([np.mean(values**power) for power in (1, 2, 4)], [0, 1, 3], rtol=0.05, atol=0.02)
