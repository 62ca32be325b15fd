// Shows a sandbox's events in Pi's interface, as the footer, notices and dialogs.

import type { ExtensionContext } from "@earendil-works/pi-coding-agent";
import { announcePort, askHost } from "./network.ts";
import type { SandboxObserver, VmState } from "./sandbox.ts";

/** What the user sees for each state of the VM. */
export const STATE_LABELS: Record<VmState, string> = {
  kvm: "kvm",
  qemu: "qemu (emulated)",
  starting: "starting",
  down: "no VM",
};

/** Returns an observer that reports to the user of one Pi session. Without an interface, notices go to stderr. */
export function createObserver({ ui, hasUI }: ExtensionContext): SandboxObserver {
  return {
    hasUser: hasUI,
    askHost: (host) => askHost(ui, host),
    listening: (port) => announcePort(ui, port),
    receipt: (message, isWarning) => ui.notify(`vmtool: ${message}`, isWarning ? "warning" : "info"),
    state: (state) => ui.setStatus("vmtool", `vmtool: ${STATE_LABELS[state]}`),
    notice(message) {
      if (hasUI) ui.notify(message, "warning");
      else console.error(message);
    },
  };
}
