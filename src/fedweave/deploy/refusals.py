"""Refusing what only a simulation can do, before any party is asked to approve it."""

from fedweave.core.parts import Need
from fedweave.deploy.app import Roster
from fedweave.methods.schedules.delayed import Delayed
from fedweave.runs.experiment import Experiment
from fedweave.runtimes.private.leaks import refuse_leaks


def check_deployable(experiment: Experiment, roster: Roster) -> None:
    """`experiment` is one federation's own."""
    method, data, privacy = experiment.method, experiment.data, experiment.method.privacy
    is_secure, holders = bool(privacy and privacy.secure), len(roster.holders)
    is_seeded = any(getattr(each, "reproducible", False) for each in (privacy, method.local))
    lacks_sizes = data.private and privacy and not (method.is_differential or privacy.max_rows)
    for is_so, problem in (
        (experiment.compare, "a comparison is simulated; deploy the method that won, with --method"),
        (experiment.leave_out, "leaving domains out is simulated; let some sites only test, with data.test_clients"),
        (experiment.drift, "drift simulates data that changes; remove it, since each site reads its own"),
        (isinstance(method.schedule, Delayed), "the schedule delayed simulates lateness; use buffered"),
        (is_seeded, "every party knows the seed, so reproducible noise would hide nothing; remove that setting"),
        (isinstance(data.public, float), "sites keep their rows, so data.public must be a file, not a share"),
        (
            method.pipeline().needs(Need.REPLAY) and (not data.standardise or data.private),
            "the server sees no rows, so inversion needs inputs that were standardised",
        ),
        (lacks_sizes, "with data.private, a secure sum needs method.privacy.max_rows: the most rows that a site has"),
        (holders and not is_secure, "key holders are for secure sums; set method.privacy.secure = true"),
        (
            roster.cluster and not (data.private or data.public),
            "federations cannot fit one scaling together; give data.public, or set data.private = true",
        ),
    ):
        if is_so:
            raise ValueError(problem)
    refuse_leaks(method, experiment)
    if privacy and is_secure and holders != privacy.key_holders:
        raise ValueError(
            f"the experiment has {privacy.key_holders} key holders, and {holders} are named; give each one's card with "
            "--holder, or change method.privacy.key_holders"
        )
