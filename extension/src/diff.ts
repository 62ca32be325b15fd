// Implements `/vmtool diff`, which shows the changes that the journal has recorded.

import type { ExtensionContext, ThemeColor } from "@earendil-works/pi-coding-agent";
import { parseDiffReply } from "./replies.ts";
import type { Sandbox } from "./sandbox.ts";
import { escapeInvisible } from "./sanitize.ts";

const MAX_DIFF_LINES = 200;

/** Shows the start of the diff for `requestedCall`. If that is empty, vmtool chooses the call. */
export async function showDiff(sandbox: Sandbox, requestedCall: string, { ui }: ExtensionContext): Promise<void> {
  const reply = await sandbox.call("unstable/diff", { call: requestedCall || undefined });
  const { call, text, remarks } = parseDiffReply(reply);
  // The text ends with a newline, so the last piece is empty.
  const lines = text.split("\n").slice(0, -1);
  const shown = lines.slice(0, MAX_DIFF_LINES).map((line) => ui.theme.fg(colourOf(line), toPrintable(line)));
  if (lines.length > MAX_DIFF_LINES) shown.push(`For the rest, run on your machine: vmtool diff ${call}`);
  ui.notify([...shown, ...remarks].join("\n"), "info");
}

function colourOf(line: string): ThemeColor {
  if (line.startsWith("+")) return "toolDiffAdded";
  if (line.startsWith("-")) return "toolDiffRemoved";
  return "toolDiffContext";
}

/** Replaces tabs with spaces, and escapes the other invisible characters. */
function toPrintable(line: string): string {
  return escapeInvisible(line.replaceAll("\t", "   "));
}
