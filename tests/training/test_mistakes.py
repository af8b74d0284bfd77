import numpy as np
import pytest
import torch
from PIL import Image

from convpool.training import mistakes
from convpool.training.data import Dataset, Examples, Preprocessing
from convpool.training.trainer import Guesses

TRUTHS = np.array([0, 0, 1, 2, 2, 2])
GUESSES = Guesses(torch.tensor([0, 2, 1, 0, 0, 3]), torch.tensor([0.9, 0.5, 1, 0.7, 0.4, 0.8]))


def test_rows_are_truths_and_columns_guesses():
    counts = mistakes.confusions(TRUTHS, GUESSES.classes.numpy(), shown=np.array([0, 2]))
    assert counts.tolist() == [[1, 1], [2, 0]]


def test_the_surest_mistakes_come_first():
    assert mistakes.worst(TRUTHS, GUESSES).tolist() == [5, 3, 1, 4]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("classes", "guessed"), [(4, TRUTHS), (2000, GUESSES.classes)])
def test_any_names_and_any_number_of_classes_are_drawn(tmp_path, classes, guessed):
    names = (r"$\broken{$", "猫", "tab\tnew\nline", "long " * 50, *map(str, range(4, classes)))
    images = torch.randint(256, (6, 3, 12, 30), dtype=torch.uint8)
    examples = Examples(images, torch.from_numpy(TRUTHS), ("\udcff$_$.png",) * 6)
    data = Dataset(examples, examples, names, Preprocessing(3, 12, 30), "")
    for save in (mistakes.save_confusion, mistakes.save_worst):
        save(data, Guesses(torch.as_tensor(guessed), GUESSES.probabilities), tmp_path / "out.png")
        with Image.open(tmp_path / "out.png") as picture:
            assert max(picture.size) < 2000
            assert len(picture.getcolors(2**24)) > 10
