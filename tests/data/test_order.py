import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppfleetx.data.loading.sampler import permute


@pytest.mark.parametrize("length", [1, 2, 7, 2**16, 2**16 + 1, 2**17, 300_007])
def test_a_shuffle_holds_every_index_once(length):
    assert np.array_equal(np.sort(permute(np.arange(length), length, 1, 0)), np.arange(length))


@given(st.integers(1, 2**50), st.integers(), st.data())
def test_a_place_does_not_depend_on_what_is_read_with_it(length, seed, data):
    places = np.array(data.draw(st.lists(st.integers(0, length - 1), min_size=1, max_size=5, unique=True)))
    together = permute(places, length, seed)
    assert together.tolist() == [permute(places[at : at + 1], length, seed)[0] for at in range(len(places))]
    assert len(set(together)) == len(places) and together.max() < length


def test_all_orders_of_a_short_dataset_are_equally_likely():
    orders = [tuple(permute(np.arange(4), 4, 0, epoch)) for epoch in range(4800)]
    counts = np.array([orders.count(order) for order in set(orders)])
    assert len(counts) == 24
    assert ((counts - 200) ** 2 / 200).sum() < 49.7  # Chi-square with 23 degrees of freedom, at 0.1%.


def test_a_long_shuffle_keeps_no_trace_of_place_neighbour_or_epoch():
    places = np.arange(100_000)
    first, second = (permute(places, 100_000, 0, epoch) for epoch in (0, 1))
    for one, other in [(places, first), (first[1:], first[:-1]), (first, second)]:
        assert abs(np.corrcoef(one, other)[0, 1]) < 4 / np.sqrt(100_000)


def test_the_order_is_frozen_because_saved_runs_resume_in_it():
    assert permute(np.arange(6), 6, 1024, 0).tolist() == [5, 4, 3, 1, 2, 0]
    assert permute(np.arange(3), 10**9, 1024, 0).tolist() == [116001817, 521575551, 793360926]
