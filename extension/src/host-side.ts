// Tells the user of tools that other extensions bring, which run on the host.

import type { ExtensionAPI } from "@earendil-works/pi-coding-agent";
import { oneLine } from "./replies.ts";

const OURS = new Set(["read", "write", "edit", "bash", "grep", "find", "ls"]);

export function hostWarnings(pi: ExtensionAPI): string[] {
  // Of Pi's built-in tools, those from an MCP server are named by vmtool, and the rest only call other tools.
  const tools = pi.getAllTools().filter(({ name, sourceInfo }) => !OURS.has(name) && !sourceInfo.path.startsWith("builtin:"));
  return [
    ...warning("tools of other extensions run on the host, outside the VM", tools),
    ...warning("MCP servers of other extensions run outside the VM", pi.getMcpServers()),
  ];
}

function warning(what: string, named: { name: string }[]): string[] {
  return named.length > 0 ? [`${what}: ${named.map(({ name }) => oneLine(name)).join(", ")}`] : [];
}
