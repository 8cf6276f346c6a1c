"""Carrying letters with Flower's own programs. fedweave takes the place of their executor."""

import os
from importlib.util import find_spec

if not find_spec("flwr"):
    raise ValueError("deploying needs Flower, which fedweave's extra installs: pip install '.[flower]' in its clone")

# Flower reads these when it is imported, here and in the programs that we start.
os.environ |= {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "FLWR_TRACING_ENABLED": "0",
    "no_proxy": ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy") or os.environ.get("NO_PROXY")])),
}
