// Blocks every call in a Pi that is too old to be sandboxed reliably.

import { type ExtensionAPI, VERSION } from "@earendil-works/pi-coding-agent";

/** Before this version, Pi runs a `!` command on the host if the extension that should run it fails. */
const MIN_PI_VERSION = "0.86.0";

/** Whether Pi is older than the minimum version, or lacks a method that the extension needs. */
export function isPiTooOld(pi: ExtensionAPI): boolean {
  const lacksMethods = typeof pi.getSettings !== "function" || typeof pi.getMcpServers !== "function";
  return lacksMethods || String(VERSION).localeCompare(MIN_PI_VERSION, "en", { numeric: true }) < 0;
}

/** Refuses all tools and `!` commands, and tells the user why. It uses only APIs that old versions of Pi also have. */
export function blockAllCalls(pi: ExtensionAPI): void {
  const reason = `vmtool: Pi ${VERSION} is too old to be sandboxed, so all tools and ! commands are blocked. Upgrade it with: pi update`;
  pi.on("tool_call", () => ({ block: true, reason }));
  pi.on("user_bash", () => ({ result: { output: reason, exitCode: 1, cancelled: false, truncated: false } }));
  pi.on("session_start", (_event, { hasUI, ui }) => {
    if (hasUI) ui.notify(reason, "error");
    else console.error(reason);
  });
}
