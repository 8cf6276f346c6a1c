import os
import shutil
import socket
import subprocess
import sys
from functools import cache

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"  # read when flwr or flwr_datasets is imported

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


# The namespace of processes ends whatever a failed test leaves running.
ISOLATED = ["unshare", "-rn", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c"]
ISOLATED += ['ip link set lo up && "$@"', "sh"]


@cache
def can_isolate():
    return bool(shutil.which("unshare")) and not subprocess.run([*ISOLATED, "true"], capture_output=True).returncode


def pytest_pyfunc_call(pyfuncitem):
    """Flower and Ray contact outside addresses unless told not to, so their tests run again where there are none.

    Fixtures would also run outside, so such a test starts its programs itself.
    """
    is_inside = "FEDWEAVE_TEST_ISOLATED" in os.environ and [name for _, name in socket.if_nameindex()] == ["lo"]
    if not pyfuncitem.get_closest_marker("deploy") or is_inside:
        return None
    if not can_isolate():
        pytest.skip("this needs a network namespace, from Linux's unshare and ip")
    command = [*ISOLATED, sys.executable, "-m", "pytest", "-qp", "no:cacheprovider", pyfuncitem.nodeid]
    own = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    options = {"cwd": pyfuncitem.config.rootpath, "env": own | {"FEDWEAVE_TEST_ISOLATED": "1"}, "timeout": 600}
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    if done.returncode:
        pytest.fail(done.stdout, pytrace=False)
    if "1 passed" not in done.stdout.splitlines()[-1]:
        pytest.skip(done.stdout.splitlines()[-2])
    return True


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["compiled", "general"])
def engine(request):
    return request.param


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
