"""Writes lower.tar and upper.tar, with entries that only root could make as files."""

import io
import tarfile


def write(path, entries):
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as archive:
        for name, content, fields in entries:
            entry = tarfile.TarInfo(name)
            entry.size, entry.mtime = len(content), 1000
            for field, value in fields.items():
                setattr(entry, field, value)
            archive.addfile(entry, io.BytesIO(content))


CAP_NET_RAW = "\x01\x00\x00\x02\x00\x20" + "\x00" * 14
XATTRS = {"SCHILY.xattr.user.note": "two\nlines", "SCHILY.xattr.security.capability": CAP_NET_RAW}

write("lower.tar", [
    ("data/removed", b"", {}),
    ("data/tree/deep/file", b"", {}),
    ("data/opaque/old", b"", {}),
    ("data/replaced", b"lower\n", {}),
    ("data/owned", b"owned\n", {"uid": 1234, "gid": 70000, "mode": 0o2755, "pax_headers": XATTRS}),
    ("data/linked", b"", {"type": tarfile.LNKTYPE, "linkname": "data/owned"}),
    ("data/big", b"".join(b"%d\n" % number for number in range(1, 200001)), {}),
    ("data/fifo", b"", {"type": tarfile.FIFOTYPE}),
    ("tools/greet", b"#!/bin/sh\necho greetings\n", {"mode": 0o755}),
    ("etc/passwd", b"service:x:1234:70000::/:/bin/sh\n", {}),
    ("etc/resolv.conf", b"", {"type": tarfile.SYMTYPE, "linkname": "/run/resolver/absent"}),
])
write("upper.tar", [
    ("data/.wh.removed", b"", {}),
    ("data/.wh.tree", b"", {}),
    ("data/opaque/new", b"", {}),
    ("data/opaque/.wh..wh..opq", b"", {}),
    ("data/replaced", b"upper\n", {}),
])
