import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import polars as pl
import pytest

from support import fedweave, patients, python

pytestmark = [
    pytest.mark.usefixtures("elsewhere"),
    pytest.mark.skipif(sys.platform == "win32", reason="it uses POSIX signals"),
]

# Forks spare each of the many processes the seconds that importing torch takes. Moments are in CPU time,
# since other tests make the same work take several times as long at one time as at another.
KILLER = """
    import os, random, signal, sys, time
    from pathlib import Path

    import fedweave.cli.comparing, fedweave.cli.leaving_out, plotly.offline, psutil, sklearn.datasets
    from fedweave.cli.app import app

    def attempt(line, number=None, seconds=0):
        if not (child := os.fork()):
            try:
                app(line.split())
            except SystemExit as end:
                os._exit(end.code or 0)
        if number:
            while not Path("killed/experiment.toml").exists():
                time.sleep(0.001)
            process = psutil.Process(child)
            moment = sum(process.cpu_times()[:2]) + seconds
            while process.status() != psutil.STATUS_ZOMBIE and sum(process.cpu_times()[:2]) < moment:
                time.sleep(0.005)
            os.kill(child, number)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert attempt("LINE --out unbroken") == 0
    began = sum(os.times()[2:4])
    assert attempt("LINE --out again") == 0
    moments, span = random.Random(0), sum(os.times()[2:4]) - began
    attempt("LINE --out killed", signal.SIGKILL, moments.random() * span / 50)
    for _ in range(10):
        number = moments.choice([signal.SIGKILL] * 3 + [signal.SIGINT, signal.SIGTERM])
        print("ended", attempt("resume killed", number, moments.uniform(0.15, 0.55) * span), flush=True)
    assert attempt("resume killed") == 0
"""


def assert_same_folders(one, other):
    """But for times, and for what holds them."""
    files = [{file.relative_to(top) for file in Path(top).rglob("*") if file.is_file()} for top in (one, other)]
    assert files[0] == files[1]
    for name in files[0]:
        first, second = Path(one, name), Path(other, name)
        if name.suffix == ".csv":
            assert (
                pl.read_csv(first)
                .drop("seconds", strict=False)
                .equals(pl.read_csv(second).drop("seconds", strict=False))
            )
        elif name.name == "summary.json":
            assert json.loads(first.read_text()) | {"seconds": 0} == json.loads(second.read_text()) | {"seconds": 0}
        elif name.name not in ("checkpoint.safetensors", "report.html"):
            assert first.read_bytes() == second.read_bytes(), name


@pytest.mark.parametrize(
    "line",
    [
        "run --method fedbuff --rounds 120 --set method.local=ditto --set method.rule=craft --set clock.spread=1",
        "compare --methods wpred,superquantile --seeds 2 --rounds 15",
    ],
    ids=["run", "compare"],
)
def test_runs_that_are_killed_at_random_moments_resume_exactly(line, tmp_path):
    line += " --set checkpoint_every=1 --set model.hidden=[32] --set partition.clients=8"
    printed = python(KILLER.replace("LINE", line), tmp_path)
    assert printed.count("ended -9") >= 2
    assert_same_folders("killed", "unbroken")


@pytest.mark.parametrize("number", [signal.SIGINT, getattr(signal, "SIGKILL", None)])
def test_a_run_stopped_in_round_4_of_6_resumes_in_a_new_process(number):
    Path("own.py").write_text(
        "import os\n"
        "def stop(row):\n"
        "    if row['round'] == 4 and 'STOP' in os.environ:\n"
        f"        os.kill(os.getpid(), {int(number)})\n"
    )
    line = "run --rounds 6 --method scaffold --set on_round=own.py:stop --set checkpoint_every=1 --out"
    stopped = subprocess.run([sys.executable, "-m", "fedweave", *line.split(), "broken"], env=os.environ | {"STOP": ""})
    assert stopped.returncode in (130, -9)
    (half_written := Path("broken/.checkpoint.safetensors.part/checkpoint.safetensors")).parent.mkdir()
    half_written.write_bytes(Path("broken/checkpoint.safetensors").read_bytes()[:5000])
    assert "after round 3" in fedweave("resume broken").output
    fedweave(f"{line} unbroken")
    assert_same_folders("broken", "unbroken")


def test_a_full_disk_leaves_the_last_good_checkpoint(tmp_path):
    line = "run --rounds 12 --method ditto --set method.schedule.cohort=2 --set checkpoint_every=1 --out"
    fedweave(f"{line} unbroken")
    code = f"""
        import resource
        from support import fedweave

        resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, 2_000_000))  # room for the states of a few clients
        print(fedweave("{line} full", 1).output)
    """
    printed = python(code, tmp_path, PYTHONDONTWRITEBYTECODE="1")  # the limit could cut that off
    assert "cannot write full/" in printed and "fedweave resume full" in printed
    assert "Resumed  after round" in fedweave("resume full").output
    assert_same_folders("full", "unbroken")


def test_a_second_process_is_refused_and_by_default_a_checkpoint_comes_within_seconds():
    command = [sys.executable, "-m", "fedweave", "run", "--rounds", "1000000", "--out", "busy"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            while not Path("busy/checkpoint.safetensors").exists():
                assert process.poll() is None
                time.sleep(0.05)
            assert "in use by another process" in fedweave("resume busy", 2).stderr
            assert "fedweave resume busy" in fedweave("report busy", 2).stderr
        finally:
            process.kill()
    assert "already at round" in fedweave("resume busy --rounds 1", 2).stderr


@pytest.mark.parametrize(
    "line",
    [
        "run --method fedadam",
        "run --set checkpoint_every=0",
        "run --leave-out each",
        "compare --methods fedavg,craft --seeds 1",
        "compare --methods fedavg --seeds 1 --tune 1",
    ],
)
def test_extending_gives_the_longer_run_and_changed_data_is_refused(line):
    patients().write_csv("t.csv")
    line += " --data t.csv --label outcome --client site"
    fedweave(f"{line} --rounds 3 --out grown")
    before = {file: file.read_bytes() for file in Path("grown").rglob("*") if file.is_file()}
    patients().with_columns(patients()["age"].scatter(7, 99)).write_csv("t.csv")
    assert "the data has changed" in fedweave("resume grown --rounds 5", 2).stderr
    assert before == {file: file.read_bytes() for file in Path("grown").rglob("*") if file.is_file()}
    patients().write_csv("t.csv", separator=";")
    fedweave("resume grown --rounds 5")
    fedweave(f"{line} --rounds 5 --out long")
    assert_same_folders("grown", "long")


def test_what_is_no_run_or_from_a_later_release_is_refused():
    assert "no run folder" in fedweave("resume nowhere", 2).stderr
    fedweave("run --rounds 1 --out a")
    assert "already ended after round 1; --rounds extends it" in fedweave("resume a").output
    assert "fedweave resume a" in fedweave("run --out a", 2).stderr
    Path("a/summary.json").write_text(Path("a/summary.json").read_text().replace('version": 1', 'version": 99'))
    for command in ("resume a", "report a", "predict a digits"):
        assert "later fedweave" in fedweave(command, 2).stderr
