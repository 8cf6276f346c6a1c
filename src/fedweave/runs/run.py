"""Running an experiment."""

from collections.abc import Callable
from pathlib import Path

from torch import nn

from fedweave.core.errors import TrainingError
from fedweave.data.federation import Federation, Owned, deal, federate
from fedweave.models.architecture import Problem
from fedweave.runs.experiment import Experiment
from fedweave.runs.folder import RunFolder, require_unused
from fedweave.runs.paths import FILES, absolute, anchored
from fedweave.runs.stopping import Stopping
from fedweave.runtimes.leave_out import domains_to_leave_out
from fedweave.runtimes.simulator import Result, Round, Simulation


def owned_rows(experiment: Experiment) -> Owned:
    return deal(experiment.data.read(), experiment.data, experiment.partition, experiment.seed)


def materials(experiment: Experiment, rows: Owned | None = None) -> tuple[Federation, nn.Module]:
    """The clients' data and the untrained model. An experiment that leaves domains out must name just one."""
    source, seed, model, rows = experiment.data, experiment.seed, experiment.model, rows or owned_rows(experiment)
    left_out = None
    if leave_out := experiment.leave_out:
        [left_out] = domains_to_leave_out(rows.owners.names, leave_out.domains)
        source = source.model_copy(update={"test_share": leave_out.validation_share})
    data = federate(rows, source, seed, model.reads_sequences, experiment.drift, left_out)
    return data, model.build(Problem(data.shape, len(data.classes), data.vocabulary), seed)


def simulation_of(experiment: Experiment, data: Federation, model: nn.Module) -> Simulation:
    options = data.classes, experiment.augment, data.unseen is not None
    return Simulation(model, data.train, data.test, experiment.method, experiment, None, *options)


def with_absolute_paths(experiment: Experiment) -> Experiment:
    changes = {}
    for name, (key, word) in FILES.items():
        if path := getattr(settings := getattr(experiment, name), key, None):
            changes[name] = settings.model_copy(update={key: absolute(path, word, Path())})
    if leave_out := experiment.leave_out:
        grid = anchored({"leave_out": {"grid": leave_out.grid}}, Path())["leave_out"]
        changes["leave_out"] = leave_out.model_copy(update=grid)
    return experiment.model_copy(update=changes)


def resolved(experiment: Experiment, data: Federation, simulation: Simulation) -> Experiment:
    """With absolute paths, and with the defaults that depend on the data worked out."""
    method = experiment.method.model_copy(update={"schedule": simulation.schedule})
    return with_absolute_paths(experiment).model_copy(update={"partition": data.partition, "method": method})


class Run:
    """An experiment that is ready to train. One that is refused leaves no folder behind."""

    result: Result

    def __init__(self, experiment: Experiment, folder: Path | None = None, rows: Owned | None = None) -> None:
        if folder:
            require_unused(folder)
        self.data, model = materials(experiment, rows)
        self.simulation = simulation_of(experiment, self.data, model)
        self.experiment = resolved(experiment, self.data, self.simulation)
        self.folder = RunFolder(folder, self.experiment, self.data, experiment.method.preset)

    def train(self, on_round: Callable[[Round], None] | None = None) -> None:
        """However it ends, the rounds that finished are saved."""
        status, stopping = "failed", Stopping()
        with stopping.listening():
            try:
                self.simulation.run(on_round)
                status = "finished"
            except ValueError as error:  # from a part; it is too late to be a refusal
                raise TrainingError(f"round {len(self.simulation.history) + 1}: {error}") from error
            except KeyboardInterrupt:
                status = "interrupted"
                raise
            finally:
                stopping.allowed = False
                self.result = self.simulation.result()
                self.folder.save(self.result, status)
