"""Locks, writes that are whole or absent, and the modes of what is written."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from torchrl_actprm import _files
from torchrl_actprm.data import Episode, Message, write_logs


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize(("before", "after"), [(None, 0o600), (0o644, 0o600), (0o400, 0o400)])
def test_logs_are_written_in_private(tmp_path, before, after):
    path = tmp_path / "logs"
    if before is not None:
        path.touch(before)
    write_logs([Episode((Message("user", "a"), Message("assistant", "b")))], path, overwrite=True)
    assert mode(path) == after


@pytest.mark.parametrize(("private", "modes"), [(True, (0o700, 0o600)), (False, (0o755, 0o644))])
def test_the_modes_of_new_folders_and_files(tmp_path, private, modes):
    with _files.write_folder(tmp_path / "out", private=private) as folder:
        _files.write_versioned(folder / "a", 1, {}, private=private)
    assert (mode(tmp_path / "out"), mode(tmp_path / "out/a")) == modes
    _files.private_folder(tmp_path / "out")
    assert mode(tmp_path / "out") == 0o700


def test_a_folder_is_replaced_whole_or_not_at_all(tmp_path):
    def write(name, fail=False):
        with _files.write_folder(tmp_path / "out") as folder:
            (folder / name).touch()
            if fail:
                raise OSError(28, "No space left on device")

    write("first")
    write("second")
    with pytest.raises(OSError, match=r"cannot write .*out: No space"):
        write("third", fail=True)
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "second"]
    (tmp_path / "out").rename(tmp_path / ".out.old")  # As a kill between the two renames leaves it.
    (tmp_path / ".out.12.partial").mkdir()
    _files.recover(tmp_path / "out")
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "second"]


def test_a_lock_refuses_or_waits(tmp_path):
    (path := tmp_path / "count").write_text("0")

    def add(_):
        with _files.locked(path, wait=True):
            path.write_text(str(int(path.read_text()) + 1))

    with _files.locked(path), pytest.raises(_files.BusyError, match="another job"):
        _files.check_unlocked(path)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(40)))
    assert (path.read_text(), list(tmp_path.iterdir())) == ("40", [path])
