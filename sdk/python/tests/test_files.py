"""Files and folders, through the blocking client."""

import io
import os
import random
from pathlib import Path

import pytest

import vmtool


@pytest.mark.parametrize("size", [0, 1, 256 << 10, (9 << 20) + 1])
@pytest.mark.parametrize("folder", ["binary/new", "/tmp/binary"])
def test_bytes_come_back_as_they_went(sandbox, folder, size):
    path, data = f"{folder}/{size}", random.Random(size).randbytes(size)
    sandbox.files.write(path, io.BytesIO(data))
    assert sandbox.files.get_info(path).size == size
    assert sandbox.files.read(path, "bytes") == b"".join(sandbox.files.read(path, "stream")) == data


@pytest.mark.parametrize("name", ["-rf", "a b\nc", "é'\"$(x)", "@at", "~tilde", "nbsp\u00a0"])
def test_names_and_text_are_taken_literally(sandbox, name):
    text = "\ufeffone\r\ntwo\rthree\0"
    sandbox.files.write(name, text)
    assert sandbox.files.read(name) == text
    assert Path(sandbox.workspace, name).read_bytes() == text.encode()


def test_files_are_listed_moved_and_removed(sandbox):
    files = sandbox.files
    files.write("managed/tool", "#!/bin/sh\n", mode=0o750)
    files.make_dir("managed/a/b")
    sandbox.commands.run("ln -s nowhere managed/link")
    files.rename("managed/tool", "managed/renamed")
    assert [(one.path, one.type) for one in files.list("managed")] == [
        ("managed/a", "folder"),
        ("managed/link", "symlink"),
        ("managed/renamed", "file"),
    ]
    files.write("managed/renamed", "shorter")
    assert (files.get_info("managed/renamed").mode, files.read("managed/renamed")) == (0o750, "shorter")
    files.remove("managed")
    assert not files.exists("managed")


def test_errors_carry_their_kind(sandbox):
    files = sandbox.files
    files.write("kinds/file", "12345", mode=0o600)
    sandbox.commands.run("truncate -s 1T /tmp/endless")
    files.write("/tmp/roots", "", user="root", mode=0o600)
    for error, attempt in [
        (FileNotFoundError, lambda: files.read("kinds/missing")),
        (FileNotFoundError, lambda: files.remove("kinds/missing")),
        (IsADirectoryError, lambda: files.read("kinds")),
        (IsADirectoryError, lambda: files.write("kinds", bytes(1 << 20))),
        (NotADirectoryError, lambda: files.list("kinds/file")),
        (NotADirectoryError, lambda: files.write("kinds/file/below", "")),
        (FileExistsError, lambda: files.make_dir("kinds/file")),
        (PermissionError, lambda: files.read("/tmp/roots")),
        (PermissionError, lambda: files.write("/tmp/roots", "")),
        (vmtool.FileTooLargeException, lambda: files.read("kinds/file", max_size=4)),
        (vmtool.FileTooLargeException, lambda: files.read("/tmp/endless", max_size=1 << 20)),
        (vmtool.InvalidArgumentException, lambda: files.remove("")),
    ]:
        with pytest.raises(error):
            attempt()
    assert files.read("/tmp/roots", user="root") == ""


def test_a_folder_makes_the_round_trip(sandbox, tmp_path):
    source, copy = tmp_path / "source", tmp_path / "copy"
    deep = Path("é" * 100, "x" * 200)
    (source / deep).mkdir(parents=True)
    (source / "empty").mkdir()
    (source / deep / "data").write_bytes(bytes(range(256)) * 4000)
    (source / "run").write_text("#!/bin/sh\necho ran\n")
    (source / "run").chmod(0o755)
    (source / "link").symlink_to("run")
    sandbox.files.upload(source, "trip")
    assert sandbox.commands.run("trip/link").stdout == "ran\n"
    assert sandbox.files.download_folder("trip", copy) == []
    assert sorted(path.relative_to(copy) for path in copy.rglob("*")) == sorted(
        path.relative_to(source) for path in source.rglob("*")
    )
    assert (copy / deep / "data").read_bytes() == (source / deep / "data").read_bytes()
    assert os.access(copy / "run", os.X_OK) and os.readlink(copy / "link") == "run"


def test_a_download_replaces_nothing_and_leads_nowhere_else(sandbox, tmp_path):
    sandbox.commands.run(
        "mkdir -p /tmp/sly/in; cd /tmp/sly; touch kept closed; chmod 0 closed; mkfifo pipe\n"
        "ln -s /etc absolute; ln -s ../.. in/up; ln -s .. in/top; ln -s top/.. in/through"
    )
    skipped = sandbox.files.download_folder("/tmp/sly", tmp_path / "out")
    assert {"absolute", "closed", "in/through", "in/up", "pipe"} == set(skipped)
    assert sorted(os.listdir(tmp_path / "out")) == ["in", "kept"]
    with pytest.raises(FileExistsError):
        sandbox.files.download_folder("/tmp/sly", tmp_path / "out")


def test_a_stream_that_is_dropped_holds_nothing_up(sandbox):
    sandbox.commands.run("truncate -s 1T /tmp/endless")
    stream = sandbox.files.read("/tmp/endless", "stream")
    assert not any(next(stream))
    assert sandbox.commands.run("echo beside").stdout == "beside\n"
    stream.close()
    assert sandbox.files.exists("/tmp/endless")
