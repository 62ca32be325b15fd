// Replaces the implementation of one of Pi's tools.

import type { ExtensionAPI, ToolDefinition } from "@earendil-works/pi-coding-agent";

/** Registers a tool that runs `execute`, but has the name, schema, prompt text and renderers of `native`. */
export function overrideTool<Schema extends ToolDefinition["parameters"], Details, State>(
  pi: ExtensionAPI,
  native: ToolDefinition<Schema, Details, State>,
  execute: ToolDefinition<Schema, Details, State>["execute"],
): void {
  // `defaultActive: false` keeps the tool from activating itself. Pi activates tools by name, so its defaults, settings
  // and flags then decide, as they do for the native tool.
  pi.registerTool({ ...native, execute, defaultActive: false });
}
