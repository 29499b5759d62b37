"""The load test's arithmetic, on cases worked by hand."""

import itertools
from dataclasses import astuple

import pytest
from scipy.stats import kstest

from draftwire_cli.bench.figures import Errors, acceptance_by_position, figures_of, percentile
from draftwire_cli.bench.plots import Plot, Series, round_ticks
from draftwire_cli.bench.server import Measurement, Speculation
from draftwire_cli.bench.traffic import Outcome, arrivals
from draftwire_cli.timing import Stopwatch


def answer(first_token, decode, tokens, cached, speculation):
    stopwatch = Stopwatch()
    stopwatch.first_token_seconds, stopwatch.decode_seconds = first_token, decode
    return Measurement("group", stopwatch, "", tokens, 40, cached, speculation)


@pytest.mark.parametrize(
    ("values", "median", "p99"),
    [([7], 7, 7), ([30, 10], 20, 29.8), ([4, 1, 100, 2, 3], 3, 96.16), (range(101), 50, 99)],
)
def test_percentiles_interpolate_between_ranks(values, median, p99):
    assert (percentile(values, 50), percentile(values, 99)) == pytest.approx((median, p99))


@pytest.mark.parametrize(
    ("histograms", "shares"),
    [
        # Ten rounds: two accepted nothing, four accepted one token, and four accepted three.
        ([(1, 3), (), (1, 1, 0, 4, 0, 0)], [0.8, 0.4, 0.4]),
        ([(5, 0, 0)], [0]),
        ([(), (0, 0)], []),
    ],
)
def test_acceptance_at_a_position_counts_the_rounds_that_got_that_far(histograms, shares):
    assert acceptance_by_position(histograms) == shares


def test_a_runs_figures():
    measurements = [
        answer(0.1, 0.4, 5, 30, Speculation(3, (0, 2), 0.05, 0.25)),
        answer(0.3, 0.6, 3, 0, Speculation(3, (2, 0), 0.15, 0.35)),
        answer(0.2, 0.0, 1, 0, Speculation(1, (), 0, 0)),
    ]
    failures = [("timeout", "late"), ("HTTP 429", "first"), ("HTTP 429", "second")]
    figures = figures_of(Outcome(measurements, failures, seconds=2, cpu_seconds=0.5))
    assert (figures.requests, figures.failed) == (6, 3)
    assert figures.errors == {"HTTP 429": Errors(2, "first"), "timeout": Errors(1, "late")}
    assert (figures.requests_per_second, figures.output_tokens_per_second) == (1.5, 4.5)
    assert astuple(figures.time_to_first_token_ms) == pytest.approx((200, 298))
    # 100 ms and 300 ms. An answer of one token has none.
    assert astuple(figures.time_per_output_token_ms) == pytest.approx((200, 298))
    assert (figures.cached_prompt_share, figures.tokens_per_round) == (0.25, 9 / 7)
    assert figures.acceptance_by_position == [0.5]
    # Four rounds in one second, of which 0.2 s drafted and 0.6 s verified.
    assert astuple(figures.round_ms) == pytest.approx((50, 150, 50))
    assert figures.generator_cpu_share == 0.25


def test_arrivals_are_seeded_and_their_gaps_exponential():
    times = arrivals(2000, rate=4, seed=1)
    assert times == arrivals(2000, 4, seed=1) != arrivals(2000, 4, seed=2)
    assert (len(times), times[0]) == (2000, 0)
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert kstest(gaps, "expon", args=(0, 1 / 4)).pvalue > 1e-3


@pytest.mark.parametrize(
    ("highest", "ticks"),
    [(100, [0, 20, 40, 60, 80, 100]), (101, [0, 50, 100, 150]), (0.27, [0, 0.1, 0.2, 0.3])],
)
def test_an_axis_has_round_ticks_that_cover_its_values(highest, ticks):
    assert round_ticks(highest) == pytest.approx(ticks)


def test_a_missing_value_leaves_a_gap_in_its_line():
    series = Series("", "red", [10, 5, None, 2])
    [(start, end)] = Plot("", "", "abcd", [series]).segments(series)
    assert (astuple(start), astuple(end)) == ((12.5, 0, 10), (37.5, 50, 5))
