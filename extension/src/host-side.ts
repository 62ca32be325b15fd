// Tells the user of the tools that run on the host.

import type { ExtensionAPI } from "@earendil-works/pi-coding-agent";
import { canSandboxChildren } from "./child-pi.ts";
import { oneLine } from "./replies.ts";

const OURS = new Set(["read", "write", "edit", "bash", "grep", "find", "ls"]);
/** The tools of an MCP server are named by vmtool itself, and the other two only find or call other tools. */
const KNOWN_SOURCES = new Set(["builtin:mcp", "builtin:codemode", "builtin:tool-search"]);
/** Pi has it everywhere, but it is off unless the user asks for it. */
const POWERSHELL = "powershell";
const CHILD_WARNING =
  "a Pi that one of these extensions starts is not sandboxed, as this build of Pi has no way to hand vmtool on. " +
  "To sandbox it too, run: vmtool install-extension";

export function hostWarnings(pi: ExtensionAPI): string[] {
  const foreign = pi.getAllTools().filter(({ name, sourceInfo }) => !OURS.has(name) && !KNOWN_SOURCES.has(sourceInfo.path));
  const ofExtensions = foreign.filter(({ sourceInfo }) => !sourceInfo.path.startsWith("builtin:"));
  const isOn = (name: string): boolean => name !== POWERSHELL || pi.getActiveTools().includes(name);
  const builtIn = foreign.filter((tool) => !ofExtensions.includes(tool) && isOn(tool.name));
  return [
    ...warning("tools of other extensions run on the host, outside the VM", ofExtensions),
    ...(ofExtensions.length > 0 && !canSandboxChildren ? [CHILD_WARNING] : []),
    ...warning("vmtool does not know these built-in tools of Pi, so they run on the host; turn them off with --exclude-tools", builtIn),
    ...warning("MCP servers of other extensions run outside the VM", pi.getMcpServers()),
  ];
}

function warning(what: string, named: { name: string }[]): string[] {
  return named.length > 0 ? [`${what}: ${named.map(({ name }) => oneLine(name)).join(", ")}`] : [];
}
