// `/vmtool allow`: the user opens a guarded file for one call. The model cannot run a command of Pi's.

import type { ExtensionCommandContext } from "@earendil-works/pi-coding-agent";
import { oneLine } from "./replies.ts";
import type { Sandbox } from "./sandbox.ts";

/** More would not fit in a dialog, and nobody should approve what they cannot see. */
const MAX_AT_ONCE = 12;

/** Without a path, offers those that the guard has refused. */
export async function allow(sandbox: Sandbox, path: string, { ui }: ExtensionCommandContext): Promise<void> {
  const paths = path ? [path] : (await sandbox.info()).refused.slice(0, MAX_AT_ONCE);
  if (paths.length === 0) return ui.notify("No change has been refused. To name a path: /vmtool allow PATH", "info");
  const list = paths.map(oneLine).join("\n");
  const risk = "Your machine may later run whatever is written there.";
  if (!path && !(await ui.confirm("Let the VM change these guarded files once?", `${list}\n\n${risk}`))) return;
  await sandbox.call("approve", { paths }, {});
  ui.notify(`Open until the end of the first call that changes it:\n${list}`, "info");
}
