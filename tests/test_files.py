import pytest

from convpool.files import atomic_path


def test_the_file_changes_only_when_the_block_ends(tmp_path):
    path = tmp_path / "picture.png"
    path.write_text("old")
    with atomic_path(path) as temporary:
        temporary.write_text("new")
        assert (temporary.suffix, path.read_text()) == (".png", "old")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["new"]


def test_an_interruption_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "picture.png"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_path(path) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_an_error_names_the_callers_path(tmp_path):
    with pytest.raises(FileNotFoundError, match="picture"), atomic_path(tmp_path / "no/picture"):
        pass
