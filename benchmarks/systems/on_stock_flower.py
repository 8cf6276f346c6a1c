"""Times a stock Flower FedAvg app on loopback, with one SuperNode for each file of arrays `x` and `y`.

python on_stock_flower.py ROUNDS FILE1.npz ... FILE4.npz

The last line is JSON, with the medians over all rounds but the first: `round`, the wall seconds of training and
evaluating, and `own`, those of the slowest node's ClientApp and of the strategy's aggregation.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median

import psutil

APP = Path(__file__).resolve().parent / "stock_flower"
HOST = "127.0.0.1"
NOTHING_OUTBOUND = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
STARTING_SECONDS, ROUND_SECONDS = 120, 300


def run_app(app, node_configs, run_config, folder, timeout, **variables):
    """Runs a Flower app to its end, and returns its log. Flower's files and the programs' logs go into `folder`."""
    link, *ports = free_ports(1 + len(node_configs))
    (folder / "config.toml").write_text(f'[superlink.local]\naddress = "{HOST}:{link}"\ninsecure = true\n')
    environment = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment |= NOTHING_OUTBOUND | {"FLWR_HOME": str(folder), "PATH": path} | variables
    with ExitStack() as programs:

        def start(log, *command):
            return programs.enter_context(running(command, folder / log, environment))

        superlink = start("link.log", "flower-superlink", "--insecure", "--host", HOST, "--port", link)
        for at, (port, config) in enumerate(zip(ports, node_configs, strict=True)):
            addresses = "--superlink", f"{HOST}:{link}", "--host", HOST, "--port", port
            start(f"node{at}.log", "flower-supernode", "--insecure", *addresses, "--node-config", as_toml(config))
        wait_for(link, superlink, folder / "link.log")
        start("run.log", "flwr", "run", app, "local", "--stream", "--run-config", as_toml(run_config)).wait(timeout)
    return (folder / "run.log").read_text()


@contextmanager
def running(command, log, environment):
    """Afterwards, that process and its descendants are gone."""
    with log.open("w") as output:
        options = {"env": environment, "cwd": log.parent, "stdout": output, "stderr": subprocess.STDOUT}
        process = psutil.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, **options)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            process.suspend()  # so that it starts no more children
            for member in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


def free_ports(count):
    with ExitStack() as held:
        return [held.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def wait_for(port, superlink, log):
    deadline = time.monotonic() + STARTING_SECONDS
    while superlink.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((HOST, port), 1):
            return
        time.sleep(0.1)
    raise RuntimeError(f"the SuperLink did not start:\n{log.read_text()}")


def as_toml(config):
    return " ".join(f"{key}={json.dumps(value)}" for key, value in config.items())


def main(arguments):
    if len(arguments) < 2 or not arguments[0].isdecimal() or int(arguments[0]) < 2:
        sys.exit(f"{__doc__}\nROUNDS must be at least 2.")
    rounds, files = int(arguments[0]), [Path(name).resolve() for name in arguments[1:]]
    if missing := [file for file in files if not file.is_file()]:
        sys.exit(f"there is no file {missing[0]}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))  # so that the programs are stopped too
    with tempfile.TemporaryDirectory() as folder:
        out, nodes = Path(folder, "rounds.json"), [{"data": str(file)} for file in files]
        config = {"rounds": rounds, "nodes": len(files), "out": str(out)}
        log = run_app(APP, nodes, config, Path(folder), STARTING_SECONDS + rounds * ROUND_SECONDS)
        if not out.exists():
            sys.exit(f"the app failed:\n{log}")
        measured = json.loads(out.read_text())
    for number, figures in enumerate(measured, 1):
        print(f"round {number}: " + ", ".join(f"{name} {value:.3f}" for name, value in figures.items()))
    print(json.dumps({name: median(figures[name] for figures in measured[1:]) for name in ("round", "own")}))


if __name__ == "__main__":
    main(sys.argv[1:])
