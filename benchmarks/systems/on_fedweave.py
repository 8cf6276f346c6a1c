"""The workloads through `fw.simulate`.

The mode is a preset's name, optionally with `+test` or `+general`; or the size of FedBuff's buffer, for which one
cohort is in flight.
"""

import workloads

import fedweave as fw


def main(name: str, rounds: int, cores: int, mode: str) -> None:
    work, (preset, *extras) = workloads.load(name), mode.split("+")

    class SameCohorts(fw.Sync):
        def select(self, roster, state):
            return work.cohort_of(roster.version), state

    local = fw.LocalSgd(lr=work.lr, batch_size=work.batch_size)
    if mode.isdigit():
        method = fw.Method(schedule=fw.Buffered(size=int(mode), concurrency=work.cohort), local=local)
    else:
        method = fw.Method(schedule=SameCohorts(), local=local, rule=fw.preset(preset).rule)
    test, engine = work.test if "test" in extras else None, "general" if "general" in extras else "auto"
    result = fw.simulate(work.model(), work.train, test, method=method, rounds=rounds, workers=cores, engine=engine)
    workloads.report(work, result.model, result.history["seconds"].to_list()[1:])


if __name__ == "__main__":
    main(*workloads.arguments())
