// Implements `/vmtool allow`, with which the user lets one call change a guarded file, or opens a secret.
//
// The model cannot run Pi's slash commands, so it cannot give itself this permission.

import type { ExtensionCommandContext } from "@earendil-works/pi-coding-agent";
import type { Sandbox } from "./sandbox.ts";
import { escapeInvisible } from "./sanitize.ts";
import { inspectSecret, offerSecret } from "./secrets.ts";

/** The most paths that are approved at once. More would not fit in the dialog, and the user must see each one. */
const MAX_PATHS = 12;

type Ui = ExtensionCommandContext["ui"];

/** Allows `path`. If that is empty, it asks the user about the paths that the guard has refused. */
export function allowGuardedPaths(sandbox: Sandbox, path: string, { ui }: ExtensionCommandContext): Promise<void> {
  return path ? allowPath(sandbox, path, ui) : allowRefusedPaths(sandbox, ui);
}

/** Does for `path` what can be done: an approval does not open a secret, and some paths cannot be opened at all. */
async function allowPath(sandbox: Sandbox, path: string, ui: Ui): Promise<void> {
  const status = await inspectSecret(sandbox, path);
  const name = escapeInvisible(path);
  if (!status) {
    await sandbox.call("approve", { paths: [path] });
    throw new Error(
      `The vmtool that runs the VM is too old to open secrets. If ${name} is one, it stays closed until you ` +
        "upgrade vmtool on that machine. If not, the next call may change it once.",
    );
  }
  switch (status.state) {
    case "open":
      return approve(sandbox, [path], ui);
    case "folder":
      return approve(sandbox, [path], ui, "\nAny secret in it stays closed. To open one: /vmtool allow FILE");
    case "denied":
      throw new Error(`${name} stays closed, as it matches \`deny-read\` under [guard] in vmtool's config.`);
    case "unshared":
      throw new Error(`${name} stays closed, as it is not in a folder that is shared with the VM, or leads out.`);
    default:
      return offerSecret(sandbox, status, ui);
  }
}

async function allowRefusedPaths(sandbox: Sandbox, ui: Ui): Promise<void> {
  const paths = (await sandbox.info()).refused.slice(0, MAX_PATHS);
  if (paths.length === 0) {
    ui.notify("There is no refused change to approve. To name a path or a secret: /vmtool allow PATH", "info");
    return;
  }
  const risk = "Your machine may later run whatever is written there.";
  if (await ui.confirm("Let the VM change these guarded files once?", `${list(paths)}\n\n${risk}`)) {
    await approve(sandbox, paths, ui);
  }
}

async function approve(sandbox: Sandbox, paths: string[], ui: Ui, remark = ""): Promise<void> {
  await sandbox.call("approve", { paths });
  const outcome = "Allowed once, for the next call that changes each path. Ask the model to try again.";
  ui.notify(`${outcome}\n${list(paths)}${remark}`, "info");
}

function list(paths: string[]): string {
  return paths.map(escapeInvisible).join("\n");
}
