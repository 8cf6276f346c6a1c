"""What every rule must do, and what each promises. A new built-in rule joins by existing."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fedweave as fw
from support import assert_close, built_in

RULES = [*(kind() for kind in built_in(fw.Rule)), fw.Craft(constraints="equality"), fw.FedMgda(epsilon=1)]
GROUPS = [slice(0, 12), slice(12, 30)]

every_rule = pytest.mark.parametrize("rule", RULES, ids=repr)
seeds = st.integers(0, 10**6)
quick = settings(max_examples=25)


def problem(seed, rows=6):
    """Updates of uneven length that partly agree, as keyword arguments of `Updates`."""
    random = np.random.default_rng(seed)
    matrix = (random.normal(size=(rows, 30)) + 0.3 * random.normal(size=30)) * random.lognormal(size=(rows, 1))
    columns = {"weights": random.uniform(1, 9, rows), "losses": random.uniform(0.1, 3, rows)}
    return {"matrix": matrix, "clients": random.permutation(10 + rows)[:rows]} | columns


def apply(rule, case, state=None, **changes):
    return rule(fw.Updates(**case | changes, groups=GROUPS), state)


def rows_of(case, chosen):
    return {name: column[chosen] for name, column in case.items()}


def cosines(matrix, direction):
    return matrix @ direction.numpy() / np.linalg.norm(matrix, axis=1) / float(direction.norm())


@every_rule
@quick
@given(seeds, st.integers(1, 40), st.integers(1, 30), st.sampled_from([np.float32, np.float64]), st.booleans())
def test_the_output_is_finite_for_awkward_updates(rule, seed, rows, rank, dtype, equal_losses):
    case, random, state = problem(seed, rows), np.random.default_rng(seed), None
    matrix = (
        random.normal(size=(rows, rank)) @ random.normal(size=(rank, 30)) * 10.0 ** random.integers(-12, 3, (rows, 1))
    )
    matrix[-1] = -matrix[0]
    matrix[random.random(rows) < 0.2] = 0
    matrix[:, : random.choice([0, 12])] = 0
    for clients in (case["clients"], case["clients"] + 3):
        losses = case["losses"] * (not equal_losses)
        direction, state = apply(rule, case, state, matrix=matrix.astype(dtype), clients=clients, losses=losses)
        assert direction.numpy().dtype == dtype
        assert direction.norm() <= 8 * np.linalg.norm(matrix, axis=1).max()


@every_rule
@quick
@given(seeds, st.integers(2, 12))
def test_the_clients_order_does_not_matter(rule, seed, rows):
    states = [None, None]
    for case in (problem(seed, rows), problem(seed + 1, rows)):
        case["losses"] = case["losses"].round()  # with ties
        expected, states[0] = apply(rule, case, states[0])
        found, states[1] = apply(rule, rows_of(case, np.random.default_rng(seed).permutation(rows)), states[1])
        assert_close(found, expected, 1e-6)


@every_rule
@pytest.mark.parametrize("factor", [1e-25, 1e-3, 1e25])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scaling_the_updates_scales_the_direction(rule, factor, dtype):
    states = [None, None]
    for case in (problem(0), problem(1)):
        expected, states[0] = apply(rule, case, states[0])
        found, states[1] = apply(rule, case, states[1], matrix=(case["matrix"] * factor).astype(dtype))
        assert_close(found.double() / factor, expected, 1e-4)


@every_rule
def test_the_scale_multiplies_the_direction_and_the_unit_of_weight_does_not(rule):
    case = problem(2)
    assert_close(apply(rule, case, scale=0.25, weights=7 * case["weights"])[0], 0.25 * apply(rule, case)[0], 1e-6)


@every_rule
@pytest.mark.parametrize("copies", [1, 2, 5])
def test_one_update_or_copies_of_it_keep_their_direction(rule, copies):
    case = problem(3, copies)
    row = case["matrix"][0]
    found, _ = apply(rule, case, matrix=np.tile(row, (copies, 1)), weights=np.ones(copies), losses=np.ones(copies))
    length = {"omg": 1.5, "craft": 1 / copies}.get(rule.kind, 1)  # CRAFT asks only for each copy's share of progress
    assert_close(found, length * row, 1e-6)


@pytest.mark.parametrize("rule", [fw.Mean(), fw.Omg(), fw.FedMgda(epsilon=1, step="unit")], ids=repr)
def test_a_client_may_be_split_into_two_of_half_the_weight(rule):
    case = problem(4)
    split = rows_of(case, [0, *range(6)])
    split["weights"][:2] /= 2
    assert_close(apply(rule, split)[0], apply(rule, case)[0], 1e-6)


@every_rule
def test_zero_updates_give_zero(rule):
    assert not apply(rule, problem(5), matrix=np.zeros((6, 30)))[0].any()


@every_rule
def test_a_parameter_that_nobody_changed_stays(rule):
    case = problem(6)
    case["matrix"][:, [0, 20]] = 0
    assert not apply(rule, case)[0][[0, 20]].any()


@every_rule
def test_a_row_of_weight_zero_is_dropped_whatever_it_holds(rule):
    case = problem(7)
    case["weights"][2], case["matrix"][2], case["losses"][2] = 0, np.nan, np.nan
    assert_close(apply(rule, case)[0], apply(rule, rows_of(case, [0, 1, 3, 4, 5]))[0], 1e-9)


@every_rule
def test_it_changes_neither_the_updates_nor_the_state_given(rule):
    first, second = problem(8), problem(9)
    _, state = apply(rule, first)
    first["matrix"][:] = 0  # a caller may reuse its memory
    matrix, stored = second["matrix"].copy(), fw.dump_state(state)
    assert torch.equal(apply(rule, second, state)[0], apply(rule, second, apply(rule, problem(8))[1])[0])
    assert np.array_equal(second["matrix"], matrix)
    assert fw.dump_state(state) == stored


@every_rule
def test_the_state_survives_a_checkpoint(rule, tmp_path):
    unbroken = resumed = None
    for seed in range(5):
        expected, unbroken = apply(rule, problem(seed), unbroken)
        found, resumed = apply(type(rule)(**dict(rule)), problem(seed), resumed)
        (tmp_path / "state").write_bytes(fw.dump_state(resumed))
        resumed = fw.load_state((tmp_path / "state").read_bytes())
        assert torch.equal(found, expected)
    assert (unbroken is None) == torch.equal(expected, apply(rule, problem(4))[0])


def _is_the_weighted_mean(rule, case, direction):
    assert_close(direction, np.average(case["matrix"], 0, case["weights"]))


def _progresses_for_everyone_in_every_layer(rule, case, direction):
    for group in GROUPS:
        assert cosines(case["matrix"][:, group], direction[group]).min() > 0


def _stays_near_the_mean_and_serves_the_worst_better(rule, case, direction):
    mean, matrix = np.average(case["matrix"], 0, case["weights"]), case["matrix"]
    assert np.linalg.norm(direction.numpy() - mean) <= rule.kappa * np.linalg.norm(mean) * (1 + 1e-9)
    assert (matrix @ direction.numpy()).min() > (matrix @ mean).min()


def _keeps_its_shares_near_the_weights(rule, case, direction):
    lengths, weights = np.linalg.norm(case["matrix"], axis=1), case["weights"] / case["weights"].sum()
    shares = np.linalg.lstsq((case["matrix"].T / lengths), direction.numpy() / (weights @ lengths))[0]
    assert shares.min() > -1e-7 and shares.sum() == pytest.approx(1)
    assert abs(shares - weights).max() <= rule.epsilon + 1e-7
    assert rule.epsilon < 1 or cosines(case["matrix"], direction).min() > 0


def _is_as_long_as_the_plain_mean(rule, case, direction):
    assert float(direction.norm()) == pytest.approx(np.linalg.norm(case["matrix"].mean(0)))


def _opposes_nobody_in_any_layer(rule, case, direction):
    _is_as_long_as_the_plain_mean(rule, case, direction)
    for group in GROUPS:
        assert (case["matrix"][:, group] @ direction[group].numpy()).min() > -1e-9


def _has_one_angle_to_every_update(rule, case, direction):
    found = cosines(case["matrix"], direction)
    assert found.min() > 0 and np.ptp(found) < 1e-9


def _withstands_a_bad_client(rule, case, direction):
    honest = case["matrix"][1:]
    case["matrix"][0], case["weights"][0] = 1e30, 1e9
    for found in (direction, apply(rule, case)[0]):
        assert ((honest.min(0) <= found.numpy()) & (found.numpy() <= honest.max(0))).all()


GUARANTEES = {
    "mean": _is_the_weighted_mean,
    "craft": _progresses_for_everyone_in_every_layer,
    "omg": _stays_near_the_mean_and_serves_the_worst_better,
    "fedmgda": _keeps_its_shares_near_the_weights,
    "fedfv": _is_as_long_as_the_plain_mean,
    "fedlf": _opposes_nobody_in_any_layer,
    "config": _has_one_angle_to_every_update,
    "median": _withstands_a_bad_client,
    "trimmed-mean": _withstands_a_bad_client,
}


@every_rule
@quick
@given(seeds, st.integers(3, 7))
def test_its_own_guarantee(rule, seed, rows):
    case = problem(seed, rows)
    GUARANTEES[rule.kind](rule, case, apply(rule, case)[0])
