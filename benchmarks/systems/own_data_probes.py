"""One measurement of benchmarks/own_data.py, in a process of its own. It prints JSON."""

import json
import resource
import sys
import time
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

BEGAN = time.perf_counter()


def peak_bytes() -> int:
    """Linux's own figure, since getrusage's starts from that of the parent."""
    if (status := Path("/proc/self/status")).exists():
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def load(path: str, rows: str, clients: str) -> dict[str, float]:
    from fedweave import load_clients

    before, began = peak_bytes(), time.perf_counter()
    data = load_clients(path, label="outcome", client="site")
    seconds = time.perf_counter() - began
    found = sum(len(y) for half in (data.train, data.test) for _, y in half.values())
    if (found, len(data.train)) != (int(rows), int(clients)):
        raise SystemExit(f"loaded {found} rows of {len(data.train)} clients")
    return {"seconds": seconds, "bytes": peak_bytes() - before}


def run(fashion: str, *options: str) -> dict[str, float]:
    """The shares are of the whole command. That of checkpoints includes the data's fingerprint."""
    from fedweave.cli.app import app
    from fedweave.report.page import Report
    from fedweave.runtimes import checkpoint, simulator

    spent = defaultdict(list)

    def clock(owner: object, name: str) -> None:
        function = getattr(owner, name)

        def timed(*arguments: object) -> object:
            began, result = time.perf_counter(), function(*arguments)
            spent[name].append(time.perf_counter() - began)
            return result

        setattr(owner, name, timed)

    for owner, name in (
        (checkpoint.Checkpoints, "write"),
        (checkpoint, "write_state"),
        (simulator.Simulation, "keep_checkpoints"),
        (Report, "html"),
    ):
        clock(owner, name)
    with TemporaryDirectory() as folder:
        arguments = ["run", "--data", fashion, "--set", "partition.clients=1000", *options, "--out", folder]
        if app(arguments, standalone_mode=False):
            raise SystemExit("the run failed")
        seconds, size = time.perf_counter() - BEGAN, Path(folder, checkpoint.FILE).stat().st_size
    shares = {"checkpoints": sum(spent["write"] + spent["keep_checkpoints"]) / seconds}
    shares["report"] = spent["html"][0] / seconds
    return {"seconds": seconds, "count": len(spent["write_state"]), "bytes": size} | shares


if __name__ == "__main__":
    print(json.dumps({"load": load, "run": run}[sys.argv[1]](*sys.argv[2:])))
