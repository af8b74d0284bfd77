"""The download, against a server of our own on the loopback interface."""

import gzip
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from idx_files import NAMES, encode, random_arrays, write_dataset

from convpool.cli import main
from convpool.training import fashion_mnist

FILES = {
    f"{name}.gz": gzip.compress(encode(array))
    for name, array in zip(NAMES, random_arrays(), strict=True)
}


class Handler(BaseHTTPRequestHandler):
    """Serves /BEHAVIOUR/NAME."""

    def do_GET(self):
        self.server.asked.append(self.path)
        _, behaviour, name = self.path.split("/")
        body = FILES[name]
        if behaviour == "silent":
            return
        self.send_response(404 if behaviour == "missing" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write({"cut": body[:-10], "wrong": body[::-1]}.get(behaviour, body))

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """A machine without Debian's package, whose download addresses lead to this server."""
    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.asked = []
    server.behave = lambda *behaviours: monkeypatch.setattr(
        fashion_mnist,
        "ADDRESSES",
        [f"http://127.0.0.1:{server.server_port}/{behaviour}/" for behaviour in behaviours],
    )
    server.behave("good")
    checksums = {name: f"md5:{hashlib.md5(body).hexdigest()}" for name, body in FILES.items()}
    monkeypatch.setattr(fashion_mnist, "CHECKSUMS", checksums)
    monkeypatch.setattr(fashion_mnist, "DEBIAN_FOLDER", tmp_path / "debian")
    monkeypatch.setattr("pooch.os_cache", lambda project: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_files_are_downloaded_once(server):
    said = []
    for _ in range(2):
        assert contents(fashion_mnist.locate(said.append)) == FILES
    assert len(server.asked) == 4
    assert len(said) == 1


def test_debians_copy_is_preferred_whatever_its_checksums(server, tmp_path):
    write_dataset(tmp_path / "debian", "{}.gz", zipped=True, seed=1)
    assert fashion_mnist.locate(print) == tmp_path / "debian"
    assert server.asked == []


@pytest.mark.parametrize("fault", ["missing", "silent", "cut", "wrong"])
def test_the_second_address_stands_in_for_the_first(server, fault):
    server.behave(fault, "good")
    assert contents(fashion_mnist.locate(print)) == FILES


@pytest.mark.parametrize(
    ("fault", "reason"), [("cut", "connection failed"), ("wrong", "checksum"), ("missing", "404")]
)
def test_a_failed_download_leaves_nothing_and_the_next_succeeds(server, tmp_path, fault, reason):
    server.behave(fault, fault)
    with pytest.raises(OSError, match=reason):
        fashion_mnist.locate(print)
    assert contents(tmp_path / "cache") == {}
    server.behave("good")
    assert contents(fashion_mnist.locate(print)) == FILES


def test_a_damaged_file_in_the_cache_is_fetched_again(server):
    name = next(iter(FILES))
    (fashion_mnist.locate(print) / name).write_bytes(b"damaged")
    assert contents(fashion_mnist.locate(print)) == FILES
    assert server.asked[4:] == [f"/good/{name}"]


def test_a_terminal_sees_progress(monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    fashion_mnist.locate(print)
    assert "100%" in capsys.readouterr().err


def test_the_command_trains_on_what_it_downloads(tmp_path, capsys):
    assert main(["train", "--epochs", "1", "--out", str(tmp_path)]) == 0
    assert f"10 classes, 28×28 grey, from {tmp_path / 'cache'}" in capsys.readouterr().out


def test_without_data_or_network_the_command_says_how_to_get_it(server, tmp_path, capsys):
    server.behave("silent", "silent")
    assert main(["train", "--out", str(tmp_path / "run")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "apt install dataset-fashion-mnist" in line
    assert "--data FOLDER" in line
    assert not (tmp_path / "run").exists()
