"""Running an experiment."""

from collections.abc import Callable
from pathlib import Path

from torch import nn

from fedweave.data.federation import Federation, federate
from fedweave.data.sources import absolute
from fedweave.models.architecture import Problem
from fedweave.runs.experiment import Experiment
from fedweave.runs.folder import RunFolder, require_unused
from fedweave.runs.stopping import Stopping
from fedweave.runtimes.simulator import Result, Round, Simulation


def materials(experiment: Experiment) -> tuple[Federation, nn.Module]:
    """The clients' data and the untrained model."""
    source, seed, model = experiment.data, experiment.seed, experiment.model
    data = federate(source.read(), source, experiment.partition, seed, model.reads_sequences, experiment.drift)
    return data, model.build(Problem(data.shape, len(data.classes), data.vocabulary), seed)


def simulation_of(experiment: Experiment, data: Federation, model: nn.Module) -> Simulation:
    return Simulation(model, data.train, data.test, experiment.method, experiment, classes=data.classes)


def resolved(experiment: Experiment, data: Federation, simulation: Simulation) -> Experiment:
    """With absolute paths, and with the defaults that depend on the data worked out."""
    sources = {"data": experiment.data, "drift": experiment.drift}
    changes: dict[str, object] = {
        key: source.model_copy(update={"path": absolute(source.path, Path())})
        for key, source in sources.items()
        if source
    }
    method = experiment.method.model_copy(update={"schedule": simulation.schedule})
    return experiment.model_copy(update=changes | {"partition": data.partition, "method": method})


class Run:
    """An experiment that is ready to train. One that is refused leaves no folder behind."""

    result: Result

    def __init__(self, experiment: Experiment, folder: Path | None = None) -> None:
        if folder:
            require_unused(folder)
        self.data, self.model = materials(experiment)
        self.simulation = simulation_of(experiment, self.data, self.model)
        self.experiment = resolved(experiment, self.data, self.simulation)
        self.folder = RunFolder(folder, self.experiment, self.data, experiment.method.preset)

    def train(self, on_round: Callable[[Round], None] | None = None) -> None:
        """However it ends, the rounds that finished are saved."""
        status, stopping = "failed", Stopping()
        with stopping.listening():
            try:
                self.simulation.run(on_round)
                status = "finished"
            except KeyboardInterrupt:
                status = "interrupted"
                raise
            finally:
                stopping.allowed = False
                self.result = self.simulation.result()
                self.folder.save(self.result, status)
