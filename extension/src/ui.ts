// What the user is told about the VM: the footer, notices and `/vmtool`.

import type { ExtensionAPI, ExtensionContext } from "@earendil-works/pi-coding-agent";
import { allow } from "./approval.ts";
import { showDiff, undo } from "./history.ts";
import { hostWarnings } from "./host-side.ts";
import { allowHost, announcePort, askHost, describePublished, publish } from "./network.ts";
import type { Machine } from "./replies.ts";
import type { Observer } from "./sandbox.ts";
import type { Session } from "./session.ts";

export const COMMAND = "vmtool";

const VERBS = "undo [CALL], diff [CALL], allow [PATH], allow-host HOST, publish [PORT]";
const MACHINES: Record<Machine, string> = { kvm: "kvm", qemu: "qemu (emulated)" };
const STATES = { ...MACHINES, starting: "starting", down: "no VM" };

export function observerFor({ ui, hasUI }: ExtensionContext): Observer {
  return {
    hasUser: hasUI,
    askHost: (host) => askHost(ui, host),
    listening: (port) => announcePort(ui, port),
    receipt: (message, isWarning) => ui.notify(`vmtool: ${message}`, isWarning ? "warning" : "info"),
    state: (state) => ui.setStatus("vmtool", `vmtool: ${STATES[state]}`),
    notice: (message) => (hasUI ? ui.notify(message, "warning") : console.error(message)),
  };
}

export function registerCommand(pi: ExtensionAPI, session: Session): void {
  pi.registerCommand(COMMAND, {
    description: `Show the VM that runs the tools, or: ${VERBS}`,
    async handler(words, ctx) {
      const { ui } = ctx;
      try {
        const [, verb, rest = ""] = /^\s*(\S*)\s*(.*?)\s*$/s.exec(words) ?? [];
        if (verb === "undo") return await undo(pi, session.sandbox(ctx), { to: rest || undefined }, ctx);
        if (verb === "diff") return await showDiff(session.sandbox(ctx), rest, ctx);
        if (verb === "allow") return await allow(session.sandbox(ctx), rest, ctx);
        if (verb === "allow-host") return await allowHost(session.sandbox(ctx), rest, ui);
        if (verb === "publish") return await publish(session.sandbox(ctx), rest, ui);
        if (verb) throw new Error(`Write /vmtool, alone or with one of: ${VERBS}`);
        const info = await session.sandbox(ctx).info();
        const lines = [
          `VM: ${info.id}`,
          `Machine: ${MACHINES[info.machine]}`,
          `Host folder: ${info.hostWorkspace}`,
          `Guest folder: ${info.guestWorkspace}`,
          `Shell: ${info.shell}`,
          `Allowed hosts: ${info.allowedHosts.join(", ") || "none"}`,
          ...info.published.map(describePublished),
          ...[...hostWarnings(pi), ...info.warnings].map((warning) => `Warning: ${warning}`),
        ];
        ui.notify(lines.join("\n"), "info");
      } catch (error) {
        ui.notify((error as Error).message, "error");
      }
    },
  });
}
