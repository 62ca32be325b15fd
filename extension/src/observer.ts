// Shows a sandbox's events in Pi's interface, as the footer, notices and dialogs.

import type { ExtensionContext } from "@earendil-works/pi-coding-agent";
import type { Footer } from "./footer.ts";
import { announcePort, askHost } from "./network.ts";
import type { SandboxObserver } from "./sandbox.ts";

/** Returns an observer that reports to the user of one Pi session. Without an interface, notices go to stderr. */
export function createObserver({ ui, hasUI }: ExtensionContext, footer: Footer): SandboxObserver {
  return {
    hasUser: hasUI,
    askHost: (host) => askHost(ui, host),
    listening: (port) => announcePort(ui, port),
    receipt: (message, isWarning) => ui.notify(`vmtool: ${message}`, isWarning ? "warning" : "info"),
    state: (state) => footer.update({ state }),
    notice(message) {
      if (hasUI) ui.notify(message, "warning");
      else console.error(message);
    },
  };
}
