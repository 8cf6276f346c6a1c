import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

import fedweave as fw
from support import assert_close, reference_cases


def omg(matrix, weights=None, kappa=0.5):
    return fw.Omg(kappa=kappa)(fw.Updates(matrix, weights))[0].numpy()


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_reference_cases(dtype):
    cases = reference_cases("fedomg.json")
    assert sum(case["degenerate"] for case in cases) >= 2
    for case in cases:
        matrix, tolerance = np.array(case["updates"], dtype), case["tolerance"] if dtype == np.float64 else 1e-4
        error = np.linalg.norm(omg(matrix, case["weights"], case["kappa"]) - case["expected"])
        assert error <= tolerance * np.linalg.norm(matrix, axis=1).max(), case["name"]


@given(st.integers(0, 10**6), st.integers(2, 9), st.integers(2, 9), st.sampled_from([0.05, 0.5, 0.9, 2]))
def test_no_general_solver_serves_the_worst_client_better(seed, rows, width, kappa):
    random = np.random.default_rng(seed)
    matrix, weights = random.normal(size=(rows, width)), random.uniform(1, 9, rows)
    mean, found = np.average(matrix, 0, weights), omg(matrix, weights, kappa)
    radius = kappa * np.linalg.norm(mean)
    constraints = [
        {"type": "ineq", "fun": lambda v: matrix @ v[1:] - v[0]},
        {"type": "ineq", "fun": lambda v: radius**2 - ((v[1:] - mean) ** 2).sum()},
    ]
    solved = minimize(lambda v: -v[0], [(matrix @ mean).min(), *mean], constraints=constraints, tol=1e-13).x[1:]
    solved = mean + (solved - mean) * min(1, radius / np.linalg.norm(solved - mean))
    assert np.linalg.norm(found - mean) <= radius * (1 + 1e-8)
    assert (matrix @ found).min() >= (matrix @ solved).min() - 1e-4 * radius


def test_where_directions_tie_it_takes_the_nearest_that_opposes_nobody():
    assert_close(omg(np.array([[2.0, 0, 0], [-1, 0, 0], [0, 3, 1]])), [0, 1, 1 / 3], 1e-6)


def test_kappa_zero_is_the_mean_and_a_mean_of_zero_stays():
    matrix = np.array([[1.0, 2], [3, -8]])
    assert_close(omg(matrix, [3, 1], 0), [1.5, -0.5])
    assert not omg(np.array([[1.0, -2], [-1, 2]])).any()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fw.Omg(kappa=-0.1), "greater than or equal to 0"),
        (lambda: omg(np.eye(2), [1, -1]), "not negative"),
        (lambda: omg(np.array([[1.0], [np.inf]])), r"clients \[1\] are not finite"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ValueError, match=message):
        build()
