// Implements `/vmtool allow`, with which the user lets one call change a guarded file.
//
// The model cannot run Pi's slash commands, so it cannot give itself this permission.

import type { ExtensionCommandContext } from "@earendil-works/pi-coding-agent";
import type { Sandbox } from "./sandbox.ts";
import { escapeInvisible } from "./sanitize.ts";

/** The most paths that are approved at once. More would not fit in the dialog, and the user must see each one. */
const MAX_PATHS = 12;

/** Approves `path`. If that is empty, it asks the user about the paths that the guard has refused. */
export async function allowGuardedPaths(
  sandbox: Sandbox,
  path: string,
  { ui }: ExtensionCommandContext,
): Promise<void> {
  const paths = path ? [path] : (await sandbox.info()).refused.slice(0, MAX_PATHS);
  if (paths.length === 0) {
    ui.notify("No change has been refused. To name a path: /vmtool allow PATH", "info");
    return;
  }
  const list = paths.map(escapeInvisible).join("\n");
  if (!path) {
    const risk = "Your machine may later run whatever is written there.";
    if (!(await ui.confirm("Let the VM change these guarded files once?", `${list}\n\n${risk}`))) return;
  }
  await sandbox.call("approve", { paths });
  ui.notify(`Allowed once, for the next call that changes each path. Ask the model to try again.\n${list}`, "info");
}
