import errno
import os
import stat

import pytest

from gatework import atomic
from tests.files import AWKWARD, files_limited_to


def write(path, data):
    with atomic.writing(path) as file:
        file.write(data)


def test_any_name_is_replaced_in_one_step(tmp_path):
    for name in AWKWARD:
        write(tmp_path / name, b"old")
        with atomic.writing(tmp_path / name) as file:
            file.write(b"new")
            file.flush()
            assert (tmp_path / name).read_bytes() == b"old"
    assert {p.name: p.read_bytes() for p in tmp_path.iterdir()} == dict.fromkeys(AWKWARD, b"new")


def test_a_failure_leaves_the_earlier_file_alone(tmp_path):
    write(tmp_path / "a", b"old")
    with pytest.raises(OSError, match=f"write {tmp_path}/a ") as error, files_limited_to(100):
        write(tmp_path / "a", bytes(200))
    assert error.value.errno == errno.EFBIG
    with pytest.raises(KeyboardInterrupt), atomic.writing(tmp_path / "a"):
        raise KeyboardInterrupt
    with pytest.raises(FileNotFoundError, match="absent/a "):
        write(tmp_path / "absent" / "a", b"")
    with pytest.raises(IsADirectoryError):
        write(tmp_path, b"")
    assert {p.name: p.read_bytes() for p in tmp_path.iterdir()} == {"a": b"old"}


def test_links_permissions_and_pipes_stay(tmp_path):
    (tmp_path / "link").symlink_to("file")
    write(tmp_path / "link", b"old")
    (tmp_path / "file").chmod(0o640)
    write(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "file").read_bytes() == b"new"
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == 0o640
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    write(tmp_path / "pipe", b"through")
    assert os.read(reader, 10) == b"through"
    os.close(reader)


def test_a_tilde_is_a_home_only_where_a_shell_would_say_so(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    for name in "~/a", "~draft", "./~":
        write(name, b"")
    written = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*")}
    assert written == {"home", "home/a", "~draft", "~"}
