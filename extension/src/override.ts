// Replaces what one of Pi's tools does, and keeps its schema, prompt text and renderers.

import type { ExtensionAPI, ToolDefinition } from "@earendil-works/pi-coding-agent";

export function override<Schema extends ToolDefinition["parameters"], Details, State>(
  pi: ExtensionAPI,
  native: ToolDefinition<Schema, Details, State>,
  execute: ToolDefinition<Schema, Details, State>["execute"],
): void {
  // Pi activates tools by name, so without a wish of their own these follow its defaults, settings and flags.
  pi.registerTool({ ...native, execute, defaultActive: false });
}
