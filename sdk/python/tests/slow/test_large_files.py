"""A file and a folder of 1 GiB travel in bounded memory."""

import resource
import zlib
from pathlib import Path

import vmtool

MIB = 1 << 20


def peak_memory(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) << 10


def test_a_gibibyte_goes_in_and_out(tmp_path):
    def content():
        return (bytes([n % 251]) * MIB for n in range(1024))

    def checksum(pieces):
        value = 0
        for piece in pieces:
            value = zlib.crc32(piece, value)
        return value

    own_before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    # The VM has half as much memory as the file is large.
    with vmtool.Sandbox(memory="512M") as sandbox:
        sandbox.files.write("folder/large", content())
        assert checksum(sandbox.files.read("folder/large", "stream")) == checksum(content())
        sandbox.files.download_folder("folder", tmp_path)
        sandbox.files.remove("folder")
        sandbox.files.upload(tmp_path, "again")
        with Path(sandbox.workspace, "again/large").open("rb") as file:
            assert checksum(iter(lambda: file.read(MIB), b"")) == checksum(content())
        assert peak_memory(sandbox.request("info")["pid"]) < 100 * MIB
    (tmp_path / "large").unlink()
    assert (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10) - own_before < 100 * MIB
