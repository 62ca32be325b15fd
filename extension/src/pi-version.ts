// Blocks every call in a Pi that is too old for the sandbox to hold.

import { type ExtensionAPI, VERSION } from "@earendil-works/pi-coding-agent";

/** Before this, Pi runs a `!` command on the host if the extension that should run it fails. */
const OLDEST = "0.86.0";

export function isTooOld(pi: ExtensionAPI): boolean {
  const lacksMethods = typeof pi.getSettings !== "function" || typeof pi.getMcpServers !== "function";
  return lacksMethods || String(VERSION).localeCompare(OLDEST, "en", { numeric: true }) < 0;
}

/** Uses only what old versions have too. */
export function blockAllCalls(pi: ExtensionAPI): void {
  const reason = `vmtool: Pi ${VERSION} is too old to be sandboxed, so all tools and ! commands are blocked. Upgrade it with: pi update`;
  pi.on("tool_call", () => ({ block: true, reason }));
  pi.on("user_bash", () => ({ result: { output: reason, exitCode: 1, cancelled: false, truncated: false } }));
  pi.on("session_start", (_event, { hasUI, ui }) => (hasUI ? ui.notify(reason, "error") : console.error(reason)));
}
