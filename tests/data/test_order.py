import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from cafm.data.order import Order


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=6), st.integers(1, 150), st.integers(0, 100))
def test_each_epoch_is_a_permutation_that_can_be_entered_anywhere(counts, window, start):
    total = sum(counts)
    whole = Order(np.array(counts), 3, window).take(0, 3 * total)
    assert (np.sort(whole.reshape(3, total)) == np.arange(total)).all()
    start %= 2 * total
    assert np.array_equal(Order(np.array(counts), 3, window).take(start, total), whole[start : start + total])


def test_epochs_and_seeds_differ():
    first, second = Order(np.array([50]), 0).take(0, 100).reshape(2, 50)
    assert (first != second).any() and (first != Order(np.array([50]), 1).take(0, 50)).any()
