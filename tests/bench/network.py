"""Throughput through vmtool's network, against QEMU's user networking to the same servers on loopback."""

import ssl
import statistics
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from guests import Qemu, Vmtool
from measuring import table

BLOCK = bytes(1 << 20)
# An emulated guest is slow to decrypt.
MEBIBYTES = {"http": 64, "https": 16}
# Where QEMU's user networking has the host's loopback.
HOST_IN_PEER = "10.0.2.2"
CASES = {
    "HTTP download": ("http", "plain.test", ""),
    "HTTP upload": ("http", "plain.test", "-T /tmp/upload"),
    "HTTPS download, with TLS passed through": ("https", "plain.test", ""),
    "HTTPS download, with a secret": ("https", "secret.test", ""),
}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def reply(self, blocks: int) -> None:
        self.send_response_only(200)
        self.send_header("Content-Length", str(blocks * len(BLOCK)))
        self.end_headers()
        for _ in range(blocks):
            self.wfile.write(BLOCK)

    def do_GET(self) -> None:
        self.reply(int(self.path.lstrip("/")))

    def do_PUT(self) -> None:
        for _ in range(int(self.path.lstrip("/"))):
            self.rfile.read(len(BLOCK))
        self.reply(0)


class Servers:
    def __init__(self, work: Path) -> None:
        new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
        script = f"{new} -subj /CN=authority -keyout ca-key.pem -out ca.pem; {new} -subj /CN=hosts -CA ca.pem -CAkey ca-key.pem"
        script += " -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:plain.test,DNS:secret.test -keyout key.pem -out cert.pem"
        subprocess.run(["sh", "-ec", script], cwd=work, check=True, capture_output=True)
        self.authority = work / "ca.pem"
        self.by_scheme = {scheme: ThreadingHTTPServer(("127.0.0.1", 0), Handler) for scheme in ("http", "https")}
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(work / "cert.pem", work / "key.pem")
        self.by_scheme["https"].socket = context.wrap_socket(self.by_scheme["https"].socket, server_side=True)
        self.environment = {"SSL_CERT_FILE": str(work / "ca.pem"), "BENCH_TOKEN": "made-up-value"}
        self.options = ["--secret=BENCH_TOKEN=secret.test"]
        for server in self.by_scheme.values():
            threading.Thread(target=server.serve_forever, daemon=True).start()
            self.options += [f"--map-host={name}.test:{server.server_port}=127.0.0.1:{server.server_port}" for name in ("plain", "secret")]

    def stop(self) -> None:
        for server in self.by_scheme.values():
            server.shutdown()


def throughput(servers: Servers, ours: Vmtool, peer: Qemu | None, rounds: int) -> str:
    guests = [guest for guest in (ours, peer) if guest]
    for guest in guests:
        guest.sh(f"head -c {MEBIBYTES['http']}M /dev/zero > /tmp/upload")
    rows = []
    for title, (scheme, name, more) in CASES.items():
        port, size = servers.by_scheme[scheme].server_port, MEBIBYTES[scheme]
        # From the end of the handshakes, as loading the certificates takes long under emulation.
        command = f"curl -fsS -o /dev/null -w '%{{time_pretransfer}} %{{time_total}}\\n' {more} {scheme}://{name}:{port}/{size}"
        commands = [command, f"{command} --resolve {name}:{port}:{HOST_IN_PEER} --cacert /tmp/ca.pem"]
        samples = [[guest.sh(line).split() for guest, line in zip(guests, commands)] for _ in range(rounds)]
        speeds = [statistics.median(size / (float(end) - float(start)) for start, end in own) for own in zip(*samples)]
        ratio = f"{speeds[0] / speeds[1]:.2f}x" if peer else "-"
        rows.append([title, f"{speeds[1]:.0f} MiB/s" if peer else "-", f"{speeds[0]:.0f} MiB/s", ratio])
    return table(["Transfer", "QEMU's user networking", "vmtool", "Ratio"], rows)
