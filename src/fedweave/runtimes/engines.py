"""The engine that a simulation's settings ask for."""

from fedweave.engine.device_engine import DeviceEngine
from fedweave.engine.engine import Engine
from fedweave.engine.job import Job
from fedweave.runtimes.ray.connection import require_ray
from fedweave.runtimes.settings import RunSettings


def engine_for(job: Job, settings: RunSettings) -> Engine:
    if settings.uses_device:
        return DeviceEngine(job, settings.engine)
    if not settings.ray:
        return Engine(job, settings.engine)
    require_ray(settings.ray)
    from fedweave.runtimes.ray.engine import RayEngine

    return RayEngine(job, settings.engine, settings.ray, settings.workers)
