"""Every function that takes a path, on paths as people type them."""

import errno
import os
import re
import signal
from pathlib import Path
from typing import NamedTuple

import fastexit as fx
import pytest
import torch
from fastexit.models import DecoderConfig, LoopedDecoder

from tests import signatures


class Kind(NamedTuple):
    save: object
    load: object
    """Gives back the size that was saved."""


def recording(size):
    return fx.Recording(fx.Signals(kl=torch.ones(size, 2)), torch.ones(size, 2))


def decoder(size):
    sizes = dict.fromkeys(("vocab_size", "hidden_size", "mlp_size"), 2)
    return LoopedDecoder(DecoderConfig(**sizes, layers=1, heads=1, rounds=size))


FILES = {
    "policy": Kind(
        lambda size, path: fx.policies.FixedDepth(size).save(path),
        lambda path: fx.policies.load(path).rounds,
    ),
    "recording": Kind(
        lambda size, path: recording(size).save(path),
        lambda path: len(fx.Recording.load(path).correct),
    ),
}
CHECKPOINT = Kind(
    lambda size, path: decoder(size).save_pretrained(path),
    lambda path: LoopedDecoder.from_pretrained(path).config.rounds,
)
files = pytest.mark.parametrize("kind", FILES.values(), ids=FILES)
everything = pytest.mark.parametrize("kind", [*FILES.values(), CHECKPOINT], ids=[*FILES, "model"])


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "home"


def test_these_are_all_that_take_a_path():
    takers = {
        name.rpartition(".")[2]
        for name, parameters in signatures.describe().items()
        if any(re.match("path|file|folder", one) for one in parameters or ())
    }
    assert takers == {"save", "load", "save_pretrained", "from_pretrained"}


@everything
@pytest.mark.parametrize("spelling", [str, Path])
def test_the_home_folder(kind, spelling, home):
    kind.save(3, spelling("~/my résultat"))
    assert (os.listdir(home), os.listdir()) == (["my résultat"], [])
    assert kind.load(spelling("~/my résultat")) == 3


@everything
def test_a_tilde_that_names_no_user_is_a_name(kind):
    kind.save(3, "~no-such-user-here")
    assert os.listdir() == ["~no-such-user-here"] and kind.load("~no-such-user-here") == 3


@everything
def test_a_read_only_target_is_kept(kind):
    kind.save(3, "kept")
    Path("kept/model.safetensors" if kind is CHECKPOINT else "kept").chmod(0o444)
    with pytest.raises(PermissionError, match=r"cannot write kept.*: it is read-only"):
        kind.save(4, "kept")
    assert kind.load("kept") == 3 and not list(Path().rglob("*.tmp"))


@files
def test_a_missing_folder_is_named(kind):
    with pytest.raises(FileNotFoundError, match="cannot write ~/absent/a: there is no folder"):
        kind.save(3, "~/absent/a")
    with pytest.raises(FileNotFoundError, match="absent/a"):
        kind.load("~/absent/a")


@files
def test_what_is_not_a_file_is_not_replaced(kind):
    os.mkfifo("pipe")
    for path, cause in (("pipe", "not a regular file"), ("new/", "a folder"), ("~", "a folder")):
        with pytest.raises(OSError, match=f"cannot write {path}: it is {cause}"):
            kind.save(3, path)
    assert os.listdir() == ["pipe"] and Path("pipe").is_fifo()


@files
def test_a_link_is_written_through(kind):
    kind.save(3, "real")
    os.symlink("real", "link")
    kind.save(4, "link")
    assert Path("link").is_symlink() and kind.load("real") == 4


@everything
def test_a_closed_folder_is_reported_by_the_users_path(kind, monkeypatch):
    def refuse(path):  # As the system does for any user but root.
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), str(path))

    monkeypatch.setattr(Path, "touch", refuse)
    with pytest.raises(PermissionError, match=r"denied: 'mine'$"):
        kind.save(3, "mine")


@everything
def test_a_write_that_runs_out_of_room(kind):
    resource = pytest.importorskip("resource")
    kind.save(3, "mine")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    with pytest.raises(OSError, match=r"too large.*: 'mine") as raised:
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (600 if kind is CHECKPOINT else 50, usual[1]))
            kind.save(4, "mine")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert ".tmp" not in str(raised.value) and not list(Path().rglob("*.tmp*"))
    assert kind.load("mine") == 3
