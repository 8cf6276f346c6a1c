"""The engine that a simulation's settings ask for."""

from fedweave.engine.engine import Engine
from fedweave.engine.job import Job
from fedweave.runtimes.settings import RunSettings


def engine_for(job: Job, settings: RunSettings) -> Engine:
    return Engine(job, settings.engine)
