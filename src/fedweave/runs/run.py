"""Running an experiment."""

from collections.abc import Callable
from pathlib import Path

from fedweave.data.federation import federate
from fedweave.models.architecture import Problem
from fedweave.runs.experiment import Experiment
from fedweave.runs.folder import RunFolder, require_unused
from fedweave.runs.stopping import Stopping
from fedweave.runtimes.simulator import Result, Round, Simulation


class Run:
    """An experiment that is ready to train. One that is refused leaves no folder behind."""

    result: Result

    def __init__(self, experiment: Experiment, folder: Path | None = None) -> None:
        if folder:
            require_unused(folder)
        source, seed = experiment.data, experiment.seed
        self.data = data = federate(source.read(), source, experiment.partition, seed, experiment.model.reads_sequences)
        self.model = experiment.model.build(Problem(data.shape, len(data.classes), data.vocabulary), seed)
        self.simulation = Simulation(self.model, data.train, data.test, experiment.method, experiment)
        if not source.is_embedded:
            source = source.model_copy(update={"path": str(Path(source.path).expanduser().absolute())})
        self.experiment = experiment.model_copy(update={"data": source, "partition": data.partition})
        self.folder = RunFolder(folder, self.experiment, data)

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
