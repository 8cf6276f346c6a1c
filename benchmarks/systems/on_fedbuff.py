"""FedBuff through `fw.simulate`, with one cohort in flight. The mode is the buffer's size."""

import workloads

import fedweave as fw


def main(name: str, rounds: int, cores: int, mode: str) -> None:
    work = workloads.load(name)
    schedule = fw.Buffered(size=int(mode), concurrency=work.cohort)
    method = fw.Method(schedule=schedule, local=fw.LocalSgd(lr=work.lr, batch_size=work.batch_size))
    result = fw.simulate(work.model(), work.train, method=method, rounds=rounds, workers=cores)
    workloads.report(work, result.model, result.history["seconds"].to_list()[1:])


if __name__ == "__main__":
    main(*workloads.arguments())
