import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

import fedweave as fw
from support import assert_close, reference_cases

FORMS = ["equality", "halfspace"]
both_forms = pytest.mark.parametrize("form", FORMS)


def craft(form, matrix, weights=None, last=None, step="unit", **options):
    return fw.Craft(constraints=form, step=step)(fw.Updates(matrix, weights, **options), last)[0]


def problem(seed, rows=5, width=12):
    random = np.random.default_rng(seed)
    return random.normal(size=(rows, width)), random.uniform(1, 9, rows), random.normal(size=width)


def unit(values):
    return values / np.linalg.norm(values, axis=-1, keepdims=True)


@both_forms
def test_reference_cases(form):
    cases = [case for case in reference_cases("craft.json") if case[form] is not None]
    assert len(cases) >= 4
    for case in cases:
        last = case["previous"] and np.array(case["previous"])
        assert_close(craft(form, np.array(case["updates"]), case["weights"], last), case[form])


@both_forms
def test_two_clients_at_right_angles_by_hand(form):
    matrix = torch.tensor([[2.0, 0.0], [0.0, 10.0]])
    assert_close(craft(form, matrix, [3, 1]), [0.75, 0.25])
    assert_close(craft(form, matrix, [3, 1], step="scaled"), [3.0, 1.0])


@given(st.sampled_from(FORMS), st.integers(0, 10**6), st.integers(2, 6))
def test_it_agrees_with_a_general_solver(form, seed, rows):
    matrix, weights, last = problem(seed, rows)
    constraint = {
        "type": "eq" if form == "equality" else "ineq",
        "fun": lambda g: unit(matrix) @ g - weights / sum(weights),
    }
    solved = minimize(lambda g: ((g - unit(last)) ** 2).sum(), unit(last), constraints=constraint, tol=1e-13)
    assert_close(craft(form, matrix, weights, last), solved.x)


@given(st.sampled_from(FORMS), st.integers(0, 10**6), st.integers(2, 40), st.integers(1, 8), st.integers(0, 14))
def test_it_stays_bounded_when_constraints_contradict_each_other(form, seed, rows, width, digits):
    matrix, weights, last = problem(seed, rows, width)
    matrix[1] = -matrix[0] + 10.0**-digits * matrix[1]
    for dtype in (np.float32, np.float64):
        assert craft(form, matrix.astype(dtype), weights, last).norm() <= 5.01


def test_softened_layers_are_counted():
    updates = fw.Updates(torch.tensor([[1.0, 1.0, 0.0], [-1.0, 0.0, 1.0]]), groups=[slice(0, 1), slice(1, 3)])
    direction, _ = fw.Craft(step="unit")(updates)
    assert updates.notes == {"softened_layers": 1}
    assert_close(direction, [0.0, 0.5, 0.5], 1e-4)


@both_forms
def test_layers_are_solved_apart(form):
    matrix, weights, last = problem(0, width=30)
    groups = [slice(0, 12), slice(12, 30)]
    apart = [craft(form, matrix[:, group], weights, last[group], "scaled") for group in groups]
    assert_close(craft(form, matrix, weights, last, "scaled", groups=groups), torch.cat(apart), 1e-9)


@both_forms
@pytest.mark.parametrize("step", ["unit", "scaled"])
def test_no_usable_row_gives_zero_and_one_is_unchanged(form, step):
    matrix, last = torch.tensor([[0.0, 0.0], [3.0, 4.0], [-1.0, 5.0]]), torch.ones(2)
    assert craft(form, matrix[:1], None, last, step).tolist() == [0, 0]
    assert craft(form, matrix, [1, 1, 0], last, step).tolist() == [3, 4]


@both_forms
@pytest.mark.parametrize("factor", [1e-30, 1e30])
def test_the_rows_order_and_size_do_not_matter(form, factor):
    matrix, weights, last = problem(1)
    scaled = (matrix[::-1] * factor).astype(np.float32)
    assert_close(craft(form, scaled, weights[::-1].copy(), last * factor), craft(form, matrix, weights, last))


def test_nearly_parallel_float32_updates_keep_their_constraints():
    random = np.random.default_rng(0)
    matrix = (random.normal(size=50_000) + 1e-3 * random.normal(size=(10, 50_000))).astype(np.float32)
    weights = 1 + 1e-3 * random.uniform(size=10)
    progress = unit(matrix.astype(float)) @ craft("equality", matrix, weights).double().numpy()
    np.testing.assert_allclose(progress, weights / weights.sum(), rtol=1e-5)


def test_the_state_is_the_direction_before_the_scale():
    matrix, weights, _ = problem(2)
    direction, state = fw.Craft()(fw.Updates(matrix, weights, scale=0.25), None)
    assert_close(direction, 0.25 * state)


def test_a_non_finite_row_is_named():
    with pytest.raises(ValueError, match=r"clients \[8\]"):
        fw.Craft()(fw.Updates(torch.tensor([[1.0], [float("nan")]]), clients=[4, 8]))


def test_in_a_run_a_scaled_step_that_has_overshot_is_forgotten():
    matrix, course = torch.tensor([[1.0, 0, 0], [0, 1, 0]]), fw.Course(np.arange(2), steps=1)
    opposed, agreed, in_run = torch.tensor([-1.0, -1, 5]), torch.tensor([1.0, -1, 5]), fw.Updates(matrix, course=course)
    assert_close(fw.Craft()(in_run, opposed)[0], [0.5, 0.5, 0])
    for rule, updates, last in (
        (fw.Craft(), in_run, agreed),
        (fw.Craft(), fw.Updates(matrix), opposed),
        (fw.Craft(restarts=False), in_run, opposed),
        (fw.Craft(step="unit"), in_run, opposed),
    ):
        assert_close(rule(updates, last)[0], [0.5, 0.5, 5 / 27**0.5])
