// Lets the user decide which hosts the VM may connect to, and which of its ports are published on the host.

import type { ExtensionContext } from "@earendil-works/pi-coding-agent";
import { parsePublishedPort, type PublishedPort } from "./replies.ts";
import type { HostScope, Sandbox } from "./sandbox.ts";

type Ui = ExtensionContext["ui"];

/** The choices in the dialog. "No" comes first, because the dialog may catch an Enter that was not meant for it. */
const ANSWERS: Record<string, HostScope> = {
  No: "no",
  "Once (until this command ends)": "once",
  "For this session": "session",
  "Always for this project": "project",
};
/** How long the dialog stays open, which is as long as vmtool keeps the connection waiting. */
const DIALOG_TIMEOUT_MS = 120_000;

/** Asks the user whether the VM may connect to `host`. */
export async function askHost(ui: Ui, host: string): Promise<HostScope> {
  const choices = Object.keys(ANSWERS);
  const answer = await ui.select(`Let the VM connect to ${host}?`, choices, { timeout: DIALOG_TIMEOUT_MS });
  return ANSWERS[answer ?? ""] ?? "dismissed";
}

/** Tells the user about a new server in the guest, and how to publish it. */
export function announcePort(ui: Ui, port: number): void {
  ui.notify(`The VM listens on port ${port}. To reach it from this machine: /vmtool publish ${port}`, "info");
}

/** Implements `/vmtool allow-host`, which allows a host for the rest of the session. */
export async function allowHost(sandbox: Sandbox, host: string, ui: Ui): Promise<void> {
  if (!host) throw new Error("Name a host: /vmtool allow-host HOST[:PORT]");
  await sandbox.call("allowHost", { host, scope: "session" });
  ui.notify(`The VM may connect to ${host} in this session.`, "info");
}

/** Implements `/vmtool publish`. If no port is given, it publishes the one that was announced last. */
export async function publishPort(sandbox: Sandbox, requestedPort: string, ui: Ui): Promise<void> {
  const port = requestedPort || sandbox.lastListening?.toString();
  if (!port) throw new Error("Name a port: /vmtool publish [HOST_PORT:]GUEST_PORT");
  const published = parsePublishedPort(await sandbox.call("publish", { port }));
  ui.notify(describePublishedPort(published), "info");
}

export function describePublishedPort({ hostPort, guestPort }: PublishedPort): string {
  return `Published: the VM's port ${guestPort} at http://127.0.0.1:${hostPort}`;
}
