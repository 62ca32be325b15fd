// The user's say on the VM's network: which hosts it may reach, and which of its ports the host can.

import type { ExtensionContext } from "@earendil-works/pi-coding-agent";
import { type Published, parsePublished } from "./replies.ts";
import type { Sandbox, Scope } from "./sandbox.ts";

type Ui = ExtensionContext["ui"];

/** "No" comes first, since the dialog may appear under an Enter that was meant for something else. */
const ANSWERS: Record<string, Scope> = {
  No: "no",
  "Once (until this command ends)": "once",
  "For this session": "session",
  "Always for this project": "project",
};
/** As long as vmtool keeps the connection waiting. */
const PATIENCE_MS = 120_000;

export async function askHost(ui: Ui, host: string): Promise<Scope> {
  const answer = await ui.select(`Let the VM connect to ${host}?`, Object.keys(ANSWERS), { timeout: PATIENCE_MS });
  return ANSWERS[answer ?? ""] ?? "dismissed";
}

export function announcePort(ui: Ui, port: number): void {
  ui.notify(`The VM listens on port ${port}. To reach it from this machine: /vmtool publish ${port}`, "info");
}

export async function allowHost(sandbox: Sandbox, host: string, ui: Ui): Promise<void> {
  if (!host) throw new Error("Name a host: /vmtool allow-host HOST[:PORT]");
  await sandbox.call("allowHost", { host, scope: "session" }, {});
  ui.notify(`The VM may connect to ${host} in this session.`, "info");
}

/** Without a port, takes the one that was announced last. */
export async function publish(sandbox: Sandbox, given: string, ui: Ui): Promise<void> {
  const port = given || sandbox.lastListening?.toString();
  if (!port) throw new Error("Name a port: /vmtool publish [HOST_PORT:]GUEST_PORT");
  ui.notify(describePublished(parsePublished(await sandbox.call("publish", { port }, {}))), "info");
}

export function describePublished({ hostPort, guestPort }: Published): string {
  return `Published: the VM's port ${guestPort} at http://127.0.0.1:${hostPort}`;
}
