"""The workloads through `fedweave.simulate`.

python on_fedweave.py WORKLOAD ROUNDS CORES MODE

With 0 rounds it runs the workload's own number. The mode is a preset's name, whose rule is taken, optionally with
`+test` or `+general`; or the size of FedBuff's buffer, for which one cohort is in flight.
"""

import workloads
from stopwatch import Stopwatch

from fedweave import Buffered, LocalSgd, LocalTorch, Method, Sync, preset, simulate


def main(name: str, rounds: int, cores: int, mode: str) -> None:
    work, (rule, *extras) = workloads.load(name), mode.split("+")

    class SameCohorts(Sync):
        def select(self, roster, state):
            return work.cohort_of(roster.version), state

    common = {"lr": work.lr, "batch_size": work.batch_size or "full", "epochs": work.epochs}
    local = LocalTorch(optimizer="adam", **common) if work.adam else LocalSgd(momentum=work.momentum, **common)
    if mode.isdigit():
        method = Method(schedule=Buffered(size=int(mode), concurrency=work.cohort), local=local)
    else:
        method = Method(schedule=SameCohorts(cohort=work.cohort), local=local, rule=preset(rule).rule)
    test, engine = work.test if "test" in extras else None, "general" if "general" in extras else "auto"
    model, rounds = work.model(), work.rounds(rounds)
    watch = Stopwatch(work.untimed, rounds)
    result = simulate(
        model, work.train, test, method=method, rounds=rounds, workers=cores, engine=engine, on_round=watch
    )
    workloads.report(work, result.model, watch.seconds, bytes=watch.peak_bytes, path=result.engine.path)


if __name__ == "__main__":
    main(*workloads.arguments())
