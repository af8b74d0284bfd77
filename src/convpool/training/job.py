"""A run from start to finish: a trainer, tied to the folder that keeps its results."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import Path

import torch

from convpool.capture.own_models import accelerate_own
from convpool.gpu.families import PROVEN, can_run_on, has_triton
from convpool.training import checkpoints, runs
from convpool.training.checkpoints import Checkpoint
from convpool.training.data import Dataset
from convpool.training.image_folder import Tracker
from convpool.training.options import Options
from convpool.training.record import Platform, Record, Source
from convpool.training.team import Team
from convpool.training.trainer import Trainer


@dataclass(frozen=True)
class Job:
    folder: Path
    record: Record
    data: Dataset
    trainer: Trainer

    def save(self) -> None:
        trainer = self.trainer
        with trainer.team.together():
            if trainer.team.leads:
                record = replace(self.record, history=tuple(trainer.history))
                state = Checkpoint(record, trainer.model.state_dict(), trainer.optimiser.state)
                runs.save(state, self.folder)

    def draw_curves(self) -> None:
        if self.trainer.team.leads and self.trainer.history:
            from convpool.training.curves import save_curves  # late: matplotlib is slow to load

            title = f"{self.record.model}: {self.record.recipe}"
            save_curves(self.trainer.history, self.folder / runs.CURVES, title)

    def draw_mistakes(self) -> None:
        guesses = self.trainer.guess()
        if self.trainer.team.leads:
            from convpool.training.mistakes import save_confusion, save_worst

            save_confusion(self.data, guesses, self.folder / runs.CONFUSION)
            save_worst(self.data, guesses, self.folder / runs.MISTAKES)


@dataclass(frozen=True)
class Workshop:
    """Where jobs run, and how they speak to the user."""

    device: torch.device
    team: Team
    say: Callable[[str], None]
    track: Tracker
    graph: bool | None = None  # whether to replay steps as a CUDA graph; None leaves it open

    @contextmanager
    def start(self, options: Options, folder: Path | None) -> Iterator[Job]:
        """Begin a run in a folder that holds none."""
        with self.team.together():
            if self.team.leads and folder:
                runs.check_unused(folder)  # now, so that a slip costs no time
        data = self._load(options)
        with ExitStack() as stack:
            with self.team.together():
                model, recipe = options.model_and_recipe(data)
                circumstances = self._circumstances(options, data)
                record = Record(model, data.classes, data.preprocessing, recipe, *circumstances)
                network, graph = self._network(record), self._replays(record)
                if self.team.leads:
                    folder = runs.create(folder)
                    stack.enter_context(runs.hold(folder))
                    runs.check_unused(folder)  # again, now that nobody else can write there
            trainer = Trainer(network, data, recipe, self.device, self.team, graph)
            job = Job(folder or Path(), record, data, trainer)
            job.save()  # so that even a run killed in its first epoch resumes
            yield job

    @contextmanager
    def resume(self, options: Options, folder: Path | None) -> Iterator[Job]:
        """Take up a run after its last finished epoch."""
        with ExitStack() as stack:
            with self.team.together():
                if self.team.leads:
                    folder = runs.find_resumable(folder)
                    stack.enter_context(runs.hold(folder))
                    runs.remove_half_written(folder)
                    checkpoint = runs.load(folder)
            folder = folder or Path()
            if self.team.size > 1:
                checkpoint = self._leaders_checkpoint(folder / runs.RESUME)
            with self.team.together():
                options = options.continuing(checkpoint.record)
            data = self._load(options)
            with self.team.together():
                record = self._carry_on(checkpoint.record, options, data)
                network, graph = self._network(record), self._replays(record)
            trainer = Trainer(network, data, record.recipe, self.device, self.team, graph)
            checkpoints.restore(trainer.model.state_dict(), checkpoint.weights)
            checkpoints.restore(trainer.optimiser.state, checkpoint.optimiser)
            trainer.skip(record.history)
            job = Job(folder, record, data, trainer)
            job.save()
            yield job

    def _load(self, options: Options) -> Dataset:
        with self.team.together():
            data = options.load_data(self.say, self.track)
        leaders = int(self.team.leaders(torch.tensor(data.checksum)))
        with self.team.together():
            if data.checksum != leaders:
                raise ValueError(f"{data.source} differs between processes 0 and {self.team.rank}")
        return data

    def _circumstances(self, options: Options, data: Dataset) -> tuple[Source, Platform]:
        folder = str(options.data.resolve()) if options.data else None
        backend, threads = options.backend or "convpool", torch.get_num_threads()
        return (
            Source(folder, options.validation, data.checksum),
            Platform(backend, self.device.type, threads, self.team.size),
        )

    def _network(self, record: Record) -> torch.nn.Module:
        torch.manual_seed(record.recipe.seed)
        torch.backends.cudnn.deterministic = True  # or a GPU's runs would not repeat
        torch.backends.cudnn.allow_tf32 = False  # float32 means float32
        backend = record.platform.backend
        if backend == "triton" and not can_run_on(self.device):
            lacking = f"a CUDA device, not {self.device}" if has_triton() else "the gpu extra"
            raise ValueError(f"--backend triton needs {lacking}: use --backend convpool")
        model = record.new_model(backend)
        if backend == "torch":
            return model
        return accelerate_own(model, "triton" if backend == "triton" else None)

    def _replays(self, record: Record) -> bool:
        possible = self.device.type == "cuda" and self.team.size == 1
        if self.graph and not possible:
            where = f"{self.team.size} on {self.device}"
            raise ValueError(f"--graph needs one process on a CUDA device, not {where}")
        usual = {"triton": True, "convpool": "graph" in PROVEN, "torch": False}
        return possible and (usual[record.platform.backend] if self.graph is None else self.graph)

    def _carry_on(self, old: Record, options: Options, data: Dataset) -> Record:
        source, platform = self._circumstances(options, data)
        if (source.checksum, len(data.classes)) != (old.data.checksum, len(old.classes)):
            raise ValueError(
                f"the images in {data.source}, or their split, are not those that this run began "
                "with: give those with --data, or start a new run"
            )
        if platform != old.platform:
            self.say(f"Rounding will differ: this run had {old.platform}, and now has {platform}")
        return replace(old, recipe=options.applied_to(old.recipe), data=source, platform=platform)

    def _leaders_checkpoint(self, path: Path) -> Checkpoint:
        """Send the leader's file to all, so that machines need no folder in common."""
        content = self.team.leaders_bytes(path.read_bytes() if self.team.leads else b"")
        return checkpoints.read(BytesIO(content), path)
