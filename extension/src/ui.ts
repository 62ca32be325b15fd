// What the user is told about the VM: the footer, notices and `/vmtool`.

import type { ExtensionAPI, ExtensionContext } from "@earendil-works/pi-coding-agent";
import { allow } from "./approval.ts";
import { hostWarnings } from "./host-side.ts";
import type { Machine } from "./replies.ts";
import type { Observer } from "./sandbox.ts";
import type { Session } from "./session.ts";

export const COMMAND = "vmtool";

const MACHINES: Record<Machine, string> = { kvm: "kvm", qemu: "qemu (emulated)" };
const STATES = { ...MACHINES, starting: "starting", down: "no VM" };

export function observerFor({ ui, hasUI }: ExtensionContext): Observer {
  return {
    state: (state) => ui.setStatus("vmtool", `vmtool: ${STATES[state]}`),
    notice: (message) => (hasUI ? ui.notify(message, "warning") : console.error(message)),
  };
}

export function registerCommand(pi: ExtensionAPI, session: Session): void {
  pi.registerCommand(COMMAND, {
    description: "Show the VM that runs the tools; with `allow [PATH]`, let it change a guarded file once",
    async handler(words, ctx) {
      const { ui } = ctx;
      try {
        const [, verb, path = ""] = /^\s*(\S*)\s*(.*?)\s*$/s.exec(words) ?? [];
        if (verb === "allow") return await allow(session.sandbox(ctx), path, ctx);
        if (verb) throw new Error("Write /vmtool, /vmtool allow or /vmtool allow PATH.");
        const info = await session.sandbox(ctx).info();
        const lines = [
          `VM: ${info.id}`,
          `Machine: ${MACHINES[info.machine]}`,
          `Host folder: ${info.hostWorkspace}`,
          `Guest folder: ${info.guestWorkspace}`,
          `Shell: ${info.shell}`,
          ...[...hostWarnings(pi), ...info.warnings].map((warning) => `Warning: ${warning}`),
        ];
        ui.notify(lines.join("\n"), "info");
      } catch (error) {
        ui.notify((error as Error).message, "error");
      }
    },
  });
}
