// Shows diffs to the user, alone or with a question. A diff comes from the guest, so it is not trusted.

import type { ExtensionContext, ThemeColor } from "@earendil-works/pi-coding-agent";
import { escapeInvisible } from "./sanitize.ts";

type Ui = ExtensionContext["ui"];

/** The most rows of a diff that a dialog holds. It cannot scroll, and must fit a small terminal with its choices. */
const MAX_DIALOG_ROWS = 12;
const NARROW_TERMINAL_COLUMNS = 78;

/** Returns the lines of a unified diff, in colour and safe to print. */
export function renderDiff(ui: Ui, diff: string): string[] {
  return linesOf(diff).map((line) => ui.theme.fg(colourOf(line), line));
}

/**
 * Shows all of `diff`, and returns the user's choice, or undefined if they dismiss the dialog.
 *
 * A diff that does not fit the dialog goes into the transcript above it, where the user can scroll.
 */
export function chooseWithDiff(ui: Ui, question: string, diff: string, choices: string[]): Promise<string | undefined> {
  const lines = renderDiff(ui, diff);
  const rows = linesOf(diff).reduce((sum, line) => sum + Math.ceil((line.length + 1) / NARROW_TERMINAL_COLUMNS), 0);
  if (rows <= MAX_DIALOG_ROWS) return ui.select([question, ...lines].join("\n"), choices);
  // Pi replaces a plain notice with the next one, which a late receipt could be. It keeps a warning.
  ui.notify(["The diff to review:", ...lines].join("\n"), "warning");
  return ui.select(`${question}\nThe whole diff is above.`, choices);
}

/** Splits a diff into lines, with spaces for tabs and escapes for the other invisible characters. */
function linesOf(diff: string): string[] {
  const lines = diff.split("\n");
  if (lines.at(-1) === "") lines.pop();
  return lines.map((line) => escapeInvisible(line.replaceAll("\t", "   ")));
}

function colourOf(line: string): ThemeColor {
  if (line.startsWith("+")) return "toolDiffAdded";
  if (line.startsWith("-")) return "toolDiffRemoved";
  return "toolDiffContext";
}
