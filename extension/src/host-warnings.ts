// Words the warnings about tools and MCP servers that run on the host, outside the VM.

import type { ExtensionAPI } from "@earendil-works/pi-coding-agent";
import { canSandboxChildren } from "./child-pi.ts";
import { escapeInvisible } from "./sanitize.ts";

const SANDBOXED_TOOLS = new Set(["read", "write", "edit", "bash", "grep", "find", "ls"]);
/**
 * The sources of tools that need no warning here. The bridge already warns about the configured MCP servers, and the
 * tools of the other two sources only find or call other tools.
 */
const EXEMPT_SOURCES = new Set(["builtin:mcp", "builtin:codemode", "builtin:tool-search"]);
/** Pi registers this tool on every platform, but it is inactive unless the user turns it on. */
const POWERSHELL = "powershell";
const UNSANDBOXED_CHILD_WARNING =
  "a Pi that one of these extensions starts is not sandboxed, as this build of Pi cannot pass vmtool on to it. " +
  "To sandbox it too, run: vmtool install-extension";

/** Returns one warning for each kind of tool or server that Pi currently has and that the VM does not contain. */
export function hostWarnings(pi: ExtensionAPI): string[] {
  const extensionTools: string[] = [];
  const builtInTools: string[] = [];
  for (const { name, sourceInfo } of pi.getAllTools()) {
    if (SANDBOXED_TOOLS.has(name) || EXEMPT_SOURCES.has(sourceInfo.path)) continue;
    if (!sourceInfo.path.startsWith("builtin:")) extensionTools.push(name);
    else if (name !== POWERSHELL || pi.getActiveTools().includes(name)) builtInTools.push(name);
  }
  const mcpServers = pi.getMcpServers().map(({ name }) => name);

  const warnings: string[] = [];
  if (extensionTools.length > 0) {
    warnings.push(`tools of other extensions run on the host, outside the VM: ${listNames(extensionTools)}`);
    if (!canSandboxChildren) warnings.push(UNSANDBOXED_CHILD_WARNING);
  }
  if (builtInTools.length > 0) {
    warnings.push(
      "vmtool does not know these built-in tools of Pi, so they run on the host; turn them off with --exclude-tools: " +
        listNames(builtInTools),
    );
  }
  if (mcpServers.length > 0) {
    warnings.push(`MCP servers of other extensions run outside the VM: ${listNames(mcpServers)}`);
  }
  return warnings;
}

function listNames(names: string[]): string {
  return names.map(escapeInvisible).join(", ");
}
