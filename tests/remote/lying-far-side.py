"""A far side of a download that says whatever is in a file, once it has greeted."""

import struct
import sys

out = sys.stdout.buffer
out.write(b"vmtool-link 1 0.1.0\n")
with open(sys.argv[1], "rb") as script:
    while chunk := script.read(32768):
        out.write(b"O" + struct.pack(">I", len(chunk)) + chunk)
out.flush()
# Until the end of the input, which is an empty frame.
while (head := sys.stdin.buffer.read(5)) not in (b"", b"I\0\0\0\0"):
    sys.stdin.buffer.read(struct.unpack(">I", head[1:])[0])
out.write(b"X\0\0\0\1\0")
