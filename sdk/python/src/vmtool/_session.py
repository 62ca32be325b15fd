"""Starts and ends a session, and reaches its log, its journal and its forks, for both clients."""

import weakref
from typing import Any

from ._connection import SHUTDOWN_SECONDS, Connection
from ._errors import ConflictException, StartFailedException
from ._launch import serve_command
from ._steps import Steps, wait_for
from ._types import Json, SandboxOptions

PROTOCOL_VERSION = 2


class Session:
    """The VM boots from the moment that this is made. It ends at the latest when this is garbage-collected."""

    def __init__(self, options: SandboxOptions) -> None:
        # The download at the end of a pod takes as long as its changes need.
        self.connection = Connection(serve_command(options), None if options.get("kubernetes") else SHUTDOWN_SECONDS)
        self.info: Json = {}
        weakref.finalize(self, self.connection.close)
        self._initialized = self.connection.request("initialize", {"protocolVersion": PROTOCOL_VERSION})

    def wait_until_ready(self) -> Steps[None]:
        try:
            if (initialized := (yield self._initialized))["protocolVersion"] != PROTOCOL_VERSION:
                raise StartFailedException(f"vmtool {initialized['version']} is older than this package; upgrade it")
            self.info = self.info or (yield self.connection.request("info", {}))
        except BaseException:
            self.connection.close()
            raise

    def close(self) -> Steps[None]:
        self.connection.close()
        yield self.connection.ended

    def request(self, method: str, params: Json) -> Steps[Any]:
        return wait_for(self.connection.request(method, params))

    def list_of(self, method: str, field: str) -> Steps[list[Json]]:
        return list((yield from self.request(method, {}))[field])

    def log(self) -> Steps[list[Json]]:
        events: list[Json] = []
        page: Json = {"cursor": 0}
        while (page := (yield from self.request("log", {"cursor": page["cursor"]})))["events"]:
            events += page["events"]
        return events

    def undo(self, to: str | None, force: bool, dry_run: bool) -> Steps[Json]:
        report: Json = yield from self.request("undo", {"to": to, "force": force, "dryRun": dry_run})
        if report["conflicts"] and not (force or dry_run):
            raise ConflictException(f"nothing was undone: {'; '.join(report['conflicts'][:8])}", report)
        return report

    def merge_fork(self, params: Json) -> Steps[Json]:
        report: Json = yield from self.request("mergeFork", params)
        conflicts = [file["path"] for file in report["files"] if file["outcome"] == "conflict"]
        if conflicts and not params["dryRun"]:
            raise ConflictException(
                f"nothing was merged, as both sides have changed {', '.join(conflicts[:8])}", report
            )
        return report

    def publish(self, port: int) -> Steps[str]:
        return f"127.0.0.1:{(yield from self.request('publish', {'port': f'0:{port}'}))['hostPort']}"
