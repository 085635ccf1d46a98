"""The choice of the worst batch, with no job."""

import random
from collections import Counter

import pytest
from memfit._probe.data import worst
from memfit._probe.data.survey import _spread


def test_the_worst_of_a_fixed_order_is_found_for_padding_and_for_sums():
    lengths = [5, 5, 5, 9, 1, 1, 10]
    assert worst.of_order([lengths], [[0, 1, 2], [3, 4, 5], [6]]) == [[3, 4, 5], [0, 1, 2]]


@pytest.mark.parametrize("seed", range(20))
def test_no_shuffled_batch_exceeds_the_worst_one_and_it_is_not_far_too_dark(seed):
    draw = random.Random(seed)
    size, count = draw.choice([4, 32, 200]), 2000
    columns = [[1 + int(draw.lognormvariate(3, 0.5)) for _ in range(count)] for _ in range(2)]
    batches = [draw.sample(range(count), size) for _ in range(1000)]
    chosen = worst.of_shuffling(columns, range(count), size, 100 * len(batches))
    assert len(set(chosen)) == size
    *largest, total, _ = worst.profile(columns, chosen)
    assert largest == [max(column) for column in columns]
    seen = max(sum(columns[0][index] for index in batch) for batch in batches)
    assert seen <= total <= seen * (1.2 if size == 200 else 2)


def test_a_sum_is_bounded_by_the_largest_samples():
    assert worst.sum_bound(Counter({7: 10}), 3, 1000) == 21


def test_a_batch_larger_than_the_pool_repeats_samples():
    assert len(worst.of_shuffling([[1, 2, 3]], range(3), 8, 10)) == 8


@pytest.mark.parametrize(
    ("sizes", "found"),
    [([100] * 3999 + [400], (0.001, 100)), ([100] * 398 + [400] * 2, (0.01, 100)), (range(1, 4000), None)],
)
def test_outliers_are_few_and_clearly_larger(sizes, found):
    assert worst.outliers(sizes, range(len(sizes))) == found


@pytest.mark.parametrize("count", [1, 2, 3, 10, 97, 1000])
def test_a_survey_visits_each_sample_once_and_the_ends_first(count):
    order = list(_spread(count))
    assert sorted(order) == list(range(count)) and set(order[:2]) == {0, count - 1}


def test_a_short_run_with_a_few_huge_samples_gets_no_darker_a_batch_than_its_shuffles_give():
    draw = random.Random(0)
    sizes = [min(int(draw.paretovariate(2) * 15), 1500) for _ in range(6000)]
    chosen = sum(sizes[index] for index in worst.of_shuffling([sizes], range(6000), 300, 100))
    shuffled = max(sum(draw.sample(sizes, 300)) for _ in range(100))
    assert shuffled <= chosen <= 1.2 * shuffled
