"""The time of one round, for every system on every workload."""

import sys
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import dataclass
from statistics import geometric_mean, median
from typing import Any

import rivals
from measuring import print_table, verdict
from runner import Failed, Runner

_OTHER_LEAD, _MEAN_LEAD, _RULE_LEAD = 1.2, 2.5, 2
_OTHERS = (
    *("wide", "bncnn", "lstm", "transformer", "resnet18", "lora"),
    *("mlp-batch1", "mlp-batch256", "mlp-full", "mlp-epochs5", "mlp-momentum", "mlp-adam"),
    *("mlp-cohort4", "mlp-cohort1000", "mlp-equal", "mlp-uneven", "lenet-batch256", "lenet-adam", "lenet-cohort4"),
)
LEADS = (
    {"mlp": 6, "lenet": 6, "cnn": 2, "resnet20": 2, "logreg": 3, "conv1d": 3}
    | dict.fromkeys(_OTHERS, _OTHER_LEAD)
    | dict.fromkeys(("held-out-1", "held-out-2", "held-out-3"), 3)
)
"""The target for each workload, in times the fastest rival, in the order that they run."""

_RULES, _WITH_RULES = {"craft": "CRAFT", "fedomg": "FedOMG"}, ("mlp", "lenet")
_OURS, _PLAIN, _FLOOR = ("fedweave", "fedavg"), ("plain loop", "-"), ("floor", "-")
_MOST_DIFFERENCE = 0.25  # systems shuffle differently, so their models are only alike

System = tuple[str, str]
"""A name and a mode."""
Figures = dict[str, Any]


@dataclass
class Timings:
    """One workload's figures by system, which are `None` where a run failed."""

    workload: str
    of: dict[System, Figures | None]

    def fastest(self, *names: str) -> System | None:
        finished = [system for system, figures in self.of.items() if figures and system[0] in names]
        return min(finished, key=lambda system: self.of[system]["seconds"], default=None)

    def lead(self, ours: System) -> float | None:
        rival = self.fastest(*rivals.MODES)
        return self.of[rival]["seconds"] / self.of[ours]["seconds"] if rival and self.of[ours] else None

    def unlike(self) -> list[System]:
        """The FedAvg runs that end far from the median, in test loss or in how far the weights moved."""
        runs = {system: each for system, each in self.of.items() if each and "loss" in each and system[1] not in _RULES}

        def agrees(figures: Figures, key: str) -> bool:
            usual = median(each[key] for each in runs.values())
            return abs(figures[key] - usual) <= _MOST_DIFFERENCE * usual

        return [system for system, each in runs.items() if not (agrees(each, "loss") and agrees(each, "moved"))]


def show(workloads: list[str], repeats: int, cores: int, rounds: int, all_modes: bool) -> None:
    scripts = {"floor": "floor", "fedweave": "on_fedweave", "plain loop": "plain_loop"}
    runners, theirs = {(name, ""): Runner(sys.executable, script) for name, script in scripts.items()}, []
    for rival, modes in rivals.MODES.items():
        for mode in (mode for mode in modes if all_modes or (rival, mode) not in rivals.SLOW_MODES):
            if (key := _runner_of((rival, mode))) not in runners and (python := rivals.interpreter(*key)):
                runners[key] = Runner(python, f"on_{rival}")
            if key in runners:
                theirs.append((rival, mode))
            else:
                print(f"{rival}, {mode} is not installed; see --install-rivals\n")
    with ExitStack() as stack:
        for runner in runners.values():
            stack.enter_context(closing(runner))
        table = [_time(name, runners, theirs, repeats, rounds, cores) for name in LEADS if name in workloads]
    _print_leads(table, cores)
    _print_checks(table)


def _runner_of(system: System) -> System:
    return system if system[1] == rivals.FREE else (system[0], "")


def _time(
    workload: str, runners: dict[System, Runner], theirs: list[System], repeats: int, rounds: int, cores: int
) -> Timings:
    rules = [("fedweave", rule) for rule in _RULES if workload in _WITH_RULES]
    theirs = [system for system in theirs if (workload, system[1]) not in rivals.CANNOT_RUN]
    systems, runs, failed = [_FLOOR, _OURS, *rules, _PLAIN, *theirs], defaultdict(list), set()
    # The floor goes first, and so prepares the data. Systems take turns, so that a busy moment is not one's alone.
    for system in systems + systems[1:] * (repeats - 1):
        if system not in failed:
            try:
                runs[system].append(figures := runners[_runner_of(system)](workload, rounds, cores, system[1]))
                _log(workload, system, _raw(figures))
            except Failed as error:
                failed.add(system)
                _log(workload, system, f"FAILED\n{error}")
    timings = Timings(workload, {system: None if system in failed else _medians(runs[system]) for system in systems})
    for ours in (_OURS, *rules):
        if lead := timings.lead(ours):
            _log(workload, ours, f"{lead:.2f} times the fastest rival")
    return timings


def _medians(runs: list[Figures]) -> Figures:
    return {key: value if key == "path" else median(run[key] for run in runs) for key, value in runs[0].items()}


def _log(workload: str, system: System, text: str) -> None:
    print(f"{workload:15}{_title(system):24}{text}", file=sys.stderr, flush=True)


def _title(system: System) -> str:
    return ", ".join(system).removesuffix(", -")


def _raw(figures: Figures) -> str:
    if "flops" in figures:
        work = f"{figures['rows']:,.0f} rows and {figures['flops'] / 1e9:.4g} GFLOP a round"
        return f"{work}, {figures['rate'] / 1e9:.0f} GFLOP/s a core"
    check = "accuracy {accuracy:.3f}  loss {loss:.3f}  moved {moved:.3g}".format_map(figures)
    return f"{_milliseconds(figures):>8} ms  {_gigabytes(figures)} GB  {check}  {figures.get('path', '')}".rstrip()


def _milliseconds(figures: Figures | None) -> str:
    return f"{1000 * figures['seconds']:,.{2 if figures['seconds'] < 0.01 else 1}f}" if figures else "failed"


def _gigabytes(figures: Figures | None) -> str:
    return f"{figures['bytes'] / 1e9:.2f}" if figures else ""


def _print_leads(table: list[Timings], cores: int) -> None:
    rate = max((each.of[_FLOOR]["rate"] for each in table if each.of[_FLOOR]), default=0)
    print(f"Times are ms per round. The floor is at {rate / 1e9:.0f} GFLOP/s a core, and memory is the peak in GB.\n")
    header = ["Workload", "Path", "fedweave", "Plain loop", "pfl", "BlazeFL", "Times the fastest rival", "Target"]
    header += ["Share of the floor", "Memory", "The rival's"]
    rows = [_row(each, ours, cores * rate) for each in table for ours in each.of if ours[0] == "fedweave"]
    if leads := [lead for each in table if each.workload in _OTHERS and (lead := each.lead(_OURS))]:
        mean, title = geometric_mean(leads), f"Geometric mean, {len(leads)} of the {len(_OTHERS)} with {_OTHER_LEAD}"
        outcome = verdict(mean >= _MEAN_LEAD) if len(leads) == len(_OTHERS) else "incomplete"
        rows.append([title, *[""] * 5, f"{mean:.2f}", f"{_MEAN_LEAD}: {outcome}", *[""] * 3])
    print_table(header, rows)


def _row(timings: Timings, ours: System, rate: float) -> list[str]:
    def best(rival: str) -> str:
        notes = [f"{mode} failed" for (name, mode), figures in timings.of.items() if name == rival and not figures]
        if system := timings.fastest(rival):
            return f"{_milliseconds(timings.of[system])} ({'; '.join([system[1], *notes])})"
        return "failed" if notes else ""

    own, floor, lead, rule = timings.of[ours], timings.of[_FLOOR], timings.lead(ours), _RULES.get(ours[1])
    target = _RULE_LEAD if rule else LEADS[timings.workload]
    return [
        f"{timings.workload}, {rule}" if rule else timings.workload,
        own["path"] if own else "",
        _milliseconds(own),
        _milliseconds(timings.of[_PLAIN]),
        *map(best, rivals.MODES),
        f"{lead:.2f}" if lead else "",
        f"{target}: {verdict(lead >= target) if lead else 'not measured'}",
        f"{floor['flops'] / rate / own['seconds']:.1%}" if floor and own else "",
        _gigabytes(own),
        _gigabytes(timings.of.get(timings.fastest(*rivals.MODES))),
    ]


def _print_checks(table: list[Timings]) -> None:
    unlike = [f"{each.workload} ({_title(system)})" for each in table for system in each.unlike()]
    check = f"the final test loss, and how far the weights moved, are within {_MOST_DIFFERENCE:.0%} of the median"
    print(f"The same work: for every FedAvg run, {check}{', EXCEPT ' + '; '.join(unlike) if unlike else ''}.\n")
