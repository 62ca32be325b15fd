// Implements `/vmtool diff`, which shows the changes that the journal has recorded.

import type { ExtensionContext } from "@earendil-works/pi-coding-agent";
import { renderDiff } from "./diff-view.ts";
import { parseDiffReply } from "./replies.ts";
import type { Sandbox } from "./sandbox.ts";

const MAX_DIFF_LINES = 200;

/** Shows the start of the diff for `requestedCall`. If that is empty, vmtool chooses the call. */
export async function showDiff(sandbox: Sandbox, requestedCall: string, { ui }: ExtensionContext): Promise<void> {
  const reply = await sandbox.call("unstable/diff", { call: requestedCall || undefined });
  const { call, text, remarks } = parseDiffReply(reply);
  const lines = renderDiff(ui, text);
  const shown = lines.slice(0, MAX_DIFF_LINES);
  if (lines.length > MAX_DIFF_LINES) shown.push(`For the rest, run on your machine: vmtool diff ${call}`);
  ui.notify([...shown, ...remarks].join("\n"), "info");
}
