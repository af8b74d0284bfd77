"""What the user asked for, and how that becomes a data set and a recipe."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from convpool.models import Backend, ModelName
from convpool.training import fashion_mnist, idx, image_folder
from convpool.training.data import Dataset, Preprocessing
from convpool.training.image_folder import Tracker
from convpool.training.pixels import Size
from convpool.training.recipes import RECIPES, Recipe
from convpool.training.record import Record


@dataclass(frozen=True)
class Options:
    """None is a choice left open: to the defaults in a new run, and to the record in an old one."""

    data: Path | None = None
    model: ModelName | None = None
    epochs: int | None = None
    lr: float | None = None
    batch_size: int | None = None
    seed: int | None = None
    image_size: Size | None = None
    validation: float | None = None
    backend: Backend | None = None
    preprocessing: Preprocessing | None = None  # no option: an old run keeps its own

    def __post_init__(self) -> None:
        self.applied_to(Recipe())  # refuses bad values before any data is read

    def applied_to(self, recipe: Recipe) -> Recipe:
        given = {name: value for name, value in asdict(self).items() if value is not None}
        return replace(recipe, **{name: given[name] for name in given.keys() & asdict(recipe)})

    def load_data(self, say: Callable[[str], None], track: Tracker) -> Dataset:
        folder = self.data or fashion_mnist.locate(say)
        if not folder.is_dir():
            problem = "is a file" if folder.exists() else "does not exist"
            raise ValueError(f"{folder} {problem}: --data takes a folder of images or IDX files")
        if not idx.is_in(folder):
            split = self.validation, self.seed or 0
            return image_folder.load(
                folder, self.image_size, *split, say, track, self.preprocessing
            )
        data = idx.load(folder)
        _, height, width = data.preprocessing.shape
        if self.validation is not None or self.image_size not in (None, (height, width)):
            raise ValueError(
                "--image-size and --validation are for folders of images, "
                f"and {folder} holds IDX files of {height}×{width} with their own test set"
            )
        return data

    def model_and_recipe(self, data: Dataset) -> tuple[ModelName, Recipe]:
        """Fill in the defaults. Sigmoid LeNet needs more steps than most folders of images give."""
        model = self.model or ("fast" if data.train.files else "lenet")
        recipe = RECIPES[model] if model == "lenet" else RECIPES[model].suited_to(data)
        return model, self.applied_to(recipe)

    def continuing(self, record: Record) -> "Options":
        """Return the options of an earlier run, which those given now must not contradict."""
        recipe, form = record.recipe, record.preprocessing
        fixed = {
            "model": record.model,
            "lr": recipe.lr,
            "batch_size": recipe.batch_size,
            "seed": recipe.seed,
            "image_size": (form.height, form.width),
        }
        # More epochs would reshape the whole of a cycle, but only extend a constant rate.
        if recipe.schedule != "constant" or (self.epochs or recipe.epochs) < len(record.history):
            fixed["epochs"] = recipe.epochs
        for name, value in fixed.items():
            if (given := getattr(self, name)) not in (None, value):
                option = "--" + name.replace("_", "-")
                raise ValueError(
                    f"this run has {option} {value}, not {given}: "
                    f"leave out {option}, or start a new run"
                )
        return replace(
            self,
            data=self.data or (Path(record.data.folder) if record.data.folder else None),
            seed=recipe.seed,
            image_size=(form.height, form.width),
            validation=record.data.validation if self.validation is None else self.validation,
            backend=self.backend or record.platform.backend,
            preprocessing=form,
        )
