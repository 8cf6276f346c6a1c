"""Which method to choose: means over seeds, their intervals, and whether a difference is more than noise."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from fedweave.core.measures import ACCURACY, Measure
from fedweave.report.findings import ALONE, IS_REFERENCE, POOLED, REFERENCES, Findings, has

BEST, TIED, BEHIND, AHEAD, UNTESTED, FAILED = "best", "within noise", "behind", "ahead", "one seed", "failed"

_CONFIDENCE = 0.95
_UNEQUAL_WORK = 2
_COLUMNS = dict.fromkeys(("mean", "margin", "gap", "gap_margin"), pl.Float64)


class Estimate(NamedTuple):
    mean: float | None
    margin: float | None
    """Half the width of Student's 95% interval, which takes two values."""

    @classmethod
    def of(cls, values: Sequence[float]) -> Estimate:
        if len(values) < 2:
            return cls(values[0] if values else None, None)
        from scipy.special import stdtrit

        error = np.std(values, ddof=1) / math.sqrt(len(values))
        return cls(float(np.mean(values)), float(stdtrit(len(values) - 1, (1 + _CONFIDENCE) / 2) * error))

    def __str__(self) -> str:
        if self.mean is None:
            return ""
        digits = decimals(self.mean)
        return f"{self.mean:z,.{digits}f}" + ("" if self.margin is None else f" ± {self.margin:,.{digits}f}")


def decimals(value: float) -> int:
    return 3 if abs(value) < 10 else max(3 - int(math.log10(abs(value))), 0)


def standings(findings: Findings, measure: Measure, column: str | None = None) -> pl.DataFrame:
    """The methods from best to worst, then the references.

    `gap` is the difference from the best method, seed by seed, since the runs of a seed share their split.
    """
    trials, column = findings.trials, column or measure.name
    failed = set(trials.filter(pl.col("error").is_not_null())["method"])
    values: dict[str, dict[int, float]] = {method: {} for method in findings.methods}
    for method, seed, value in trials.select("method", "seed", column).drop_nulls().iter_rows():
        values[method] |= {} if method in failed else {seed: value}
    estimates = {method: Estimate.of(list(own.values())) for method, own in values.items()}

    def rank(method: str) -> tuple[bool, float]:
        mean = estimates[method].mean
        return method in REFERENCES, math.inf if mean is None else -measure.sign * mean

    order, rows = sorted(values, key=rank), []
    best = {} if order[0] in REFERENCES else values[order[0]]
    for method in order:
        gap = Estimate.of([value - best[seed] for seed, value in values[method].items() if seed in best])
        is_best = bool(best) and method == order[0]
        verdict = FAILED if not values[method] else BEST if is_best else _verdict(gap, measure)
        rows.append((method, len(values[method]), *estimates[method], *((None, None) if is_best else gap), verdict))
    schema = {"method": pl.String, "seeds": pl.Int64, **_COLUMNS, "verdict": pl.String}
    return pl.DataFrame(rows, schema=schema, orient="row")


def _verdict(gap: Estimate, measure: Measure) -> str:
    if gap.mean is None or gap.margin is None:
        return UNTESTED
    return TIED if abs(gap.mean) <= gap.margin else AHEAD if measure.sign * gap.mean > 0 else BEHIND


def overview(findings: Findings) -> pl.DataFrame:
    """The standings by the first measure, with those of the worst-served clients beside them."""
    measure = findings.judged
    worst = standings(findings, measure, measure.worst).drop("seeds")
    worst = worst.rename({name: f"worst_{name}".removesuffix("_mean") for name in worst.columns[1:]})
    return standings(findings, measure).join(worst, "method", maintain_order="left")


def best_method(table: pl.DataFrame) -> str | None:
    """Of the standings, if any finished."""
    return next(iter(table.filter(verdict=BEST)["method"]), None)


def conclusions(findings: Findings) -> list[str]:
    """The first sentence is the answer, unless a note must come before it."""
    return [*findings.notes, *(_judgement(findings) if findings.comparable else ()), *_privacy(findings)]


def _privacy(findings: Findings) -> list[str]:
    if not has(trials := findings.trials, "privacy"):
        return []
    if len(trials) == 1:
        return [trials["privacy"].item()]
    unsafe = trials.filter(pl.col("privacy").str.starts_with("NOT PRIVATE"))["method"].unique(maintain_order=True)
    whose = "a cluster's own clients, in every head's model" if findings.subject == "cluster" else "one run's model"
    beyond = (
        "" if findings.subject == "cluster" else " So do the choice among runs, and any further run on the same data."
    )
    return [
        *[f"NOT PRIVATE, since the noise follows from the seed: {', '.join(unsafe)}."] * bool(len(unsafe)),
        *[f"An epsilon covers {whose}. The figures here are the simulation's own, and lie outside it.{beyond}"]
        * has(trials, "epsilon"),
    ]


def _judgement(findings: Findings) -> list[str]:
    if not (findings.measured or has(findings.trials, "error")):
        return ["No round was evaluated on test data, so there is nothing to judge by."]
    measure = findings.judged
    table = standings(findings, measure)
    methods, leader = table.filter(~IS_REFERENCE), table.row(0, named=True)
    if leader["verdict"] != BEST:
        return ["No method finished.", *_failures(findings)]
    figure = Estimate(leader["mean"], leader["margin"])
    if len(methods) == 1:
        answer = [f"{leader['method']} reaches a mean {measure.title} of {figure} over the clients."]
    else:
        answer = [f"Choose {leader['method']}: it has the best mean {measure.title} over the clients, {figure}."]
        answer += _against_others(methods)
    return [*answer, *_for_the_worst(findings, measure), *_against_references(table), *_caveats(findings)]


def _named(table: pl.DataFrame, verdict: str) -> str:
    *others, last = table.filter(pl.col("verdict") == verdict)["method"].to_list() or [""]
    return f"{', '.join(others)} and {last}" if others else last


def _against_others(methods: pl.DataFrame) -> Iterator[str]:
    if behind := _named(methods, BEHIND):
        yield f"It is ahead of {behind} by more than the noise between seeds."
    if tied := _named(methods, TIED):
        yield f"Its lead over {tied} is within the noise, so these results do not show it to be better. More seeds may."
    if untested := _named(methods, UNTESTED):
        yield f"Its lead over {untested} may be noise: telling takes at least two seeds that both have run with."


def _for_the_worst(findings: Findings, measure: Measure) -> Iterator[str]:
    table = standings(findings, measure, measure.worst).filter(~IS_REFERENCE)
    method, _, mean, margin, *_ = table.row(0)
    if len(table) == 1:
        yield f"The worst-served clients get {Estimate(mean, margin)}."
    else:
        doubt = f", within the noise of {tied}" if (tied := _named(table, TIED)) else ""
        yield f"The worst-served clients do best under {method}, with {Estimate(mean, margin)}{doubt}."


def _against_references(table: pl.DataFrame) -> Iterator[str]:
    subjects = {ALONE: "Clients that train alone reach", POOLED: "Pooling all the data reaches"}
    meanings = {
        (ALONE, BEHIND): ", so federating pays",
        (ALONE, AHEAD): ", which is better: a shared model does not pay here, so try one per client, as ditto has",
        (POOLED, BEHIND): ", which is worse. It may overfit, or need another rate: try early_stopping or tuning",
        (POOLED, AHEAD): ", which is what keeping the data apart costs",
    }
    for method, _, mean, margin, _, _, verdict in table.filter(IS_REFERENCE).iter_rows():
        meaning = (
            f", within the noise of {table['method'][0]}" if verdict == TIED else meanings.get((method, verdict), "")
        )
        if verdict != FAILED:
            yield f"{subjects[method]} {Estimate(mean, margin)}{meaning}."


def _caveats(findings: Findings) -> Iterator[str]:
    if (wanted := findings.measures[0]) not in (findings.judged, ACCURACY):
        yield f"No client has a value for {wanted.title}, so the methods are judged by {findings.judged.title} instead."
    yield from _failures(findings)
    trials = findings.trials.filter(~IS_REFERENCE & pl.col("error").is_null())
    if has(trials, "trips"):
        work = trials.group_by("method", maintain_order=True).agg(pl.col("trips").mean()).sort("trips").rows()
        if work[-1][1] > _UNEQUAL_WORK * work[0][1]:
            (fewest, few), (most, many) = work[0], work[-1]
            yield f"The work was unequal: {fewest} had {few:,.0f} client trips, and {most} {many:,.0f}."


def _failures(findings: Findings) -> Iterator[str]:
    failed = findings.trials.drop_nulls("error").unique("method", keep="first", maintain_order=True)
    for method, seed, error in failed.select("method", "seed", "error").iter_rows():
        yield f"{method} is left out, since it did not finish with seed {seed}: {error}."
