"""Which layers `compress` leaves dense next."""

import numpy as np
import pytest

from paddlenlp_asp.workflows.compress.budget import next_dense_layers


@pytest.mark.parametrize("seed", range(20))
def test_dense_layers_come_in_pairs_by_cost_and_never_take_all(seed):
    random = np.random.default_rng(seed)
    units = [[f"v{at}", f"o{at}"] if at % 3 == 0 else [f"w{at}"] for at in range(random.integers(2, 30))]
    sizes = {name: int(random.choice([1, 4])) for unit in units for name in unit}
    costs = random.lognormal(0, 2, len(units))
    layers = [
        {"name": name, "unit": unit, "cost": cost}
        for unit, cost in zip(units, costs, strict=True)
        for name in unit
    ]
    in_order = sorted(layers, key=lambda layer: -layer["cost"] / sum(map(sizes.get, layer["unit"])))
    dense, rounds = [], 0
    while more := next_dense_layers(layers, sizes, dense, 1.01):
        dense, rounds = dense + more, rounds + 1
        assert dense == [layer["name"] for layer in in_order[: len(dense)]]
        assert all(set(unit) <= set(dense) or set(unit).isdisjoint(dense) for unit in units)
    assert sum(map(sizes.get, dense)) <= 7 / 8 * sum(sizes.values()) and rounds <= 7
    assert len(next_dense_layers(layers, sizes, [], 2.5)) >= len(next_dense_layers(layers, sizes, [], 1.5))


@pytest.mark.parametrize(("excess", "added"), [(1.01, 1), (2, 0)])
def test_the_last_few_weights_are_left_dense_only_if_that_is_expected_to_be_enough(excess, added):
    sizes = dict.fromkeys(map(str, range(64)), 1)
    layers = [{"name": name, "unit": [name], "cost": 1} for name in sizes]
    assert len(next_dense_layers(layers, sizes, list(sizes)[:55], excess)) == added
