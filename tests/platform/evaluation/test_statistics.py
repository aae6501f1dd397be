import numpy as np
import pytest
import scipy.stats

from tokenmill.evaluation.statistics import Metric, bits, difference, estimate

MEAN, RATIO = Metric("x"), Metric("x", "n", bits)


def rows(values, **columns):
    columns = {"x": values} | columns
    lists = [np.asarray(column).tolist() for column in columns.values()]
    return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]


@pytest.mark.parametrize(("right", "count"), [(0, 5), (3, 7), (40, 40), (600, 1838)])
def test_a_share_has_wilsons_interval(right, count):
    expected = scipy.stats.binomtest(right, count).proportion_ci(method="wilson")
    assert estimate(MEAN, rows(np.arange(count) < right)).interval == pytest.approx(expected)


def test_means_and_their_differences_have_students_intervals():
    before, noise = np.random.default_rng(0).normal(size=(2, 9))
    after = before + 0.1 + 0.01 * noise
    alone = scipy.stats.ttest_1samp(before, 0).confidence_interval()
    assert estimate(MEAN, rows(before)).interval == pytest.approx(alone)
    paired = scipy.stats.ttest_rel(after, before).confidence_interval()
    assert difference(MEAN, rows(before), rows(after)).interval == pytest.approx(paired)


def test_intervals_of_ratios_and_paired_shares_cover_the_truth_19_times_in_20():
    chance, covered = np.random.default_rng(1), []
    for _ in range(500):
        sizes, hardness = chance.integers(10, 200, 60), chance.random(60)
        losses = rows(-sizes * chance.gamma(8, 0.25, 60), n=sizes)
        low, high = estimate(RATIO, losses).interval
        a, b = (rows(hardness + 0.2 * chance.random(60) < skill) for skill in (0.5, 0.6))
        least, most = difference(MEAN, a, b).interval
        covered.append([low < bits(-2) < high, least < 0.1 < most])
    assert np.mean(covered, 0) == pytest.approx([0.95, 0.95], abs=0.025)


def test_a_few_rows_prove_little():
    assert estimate(MEAN, rows([2.5])).interval is None
    assert difference(MEAN, rows([True, True]), rows([False, False])).interval[1] > 0
