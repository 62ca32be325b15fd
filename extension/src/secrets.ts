// Lets the user open a secret file to the VM, masked or real, for the rest of the session.

import type { ExtensionContext } from "@earendil-works/pi-coding-agent";
import { parseSecretStatus, type SecretStatus } from "./replies.ts";
import type { Sandbox } from "./sandbox.ts";
import { escapeInvisible } from "./sanitize.ts";

/** The choices in the dialog. "No" comes first, because the dialog may catch an Enter that was not meant for it. */
const NO = "No";
const MASKED = "Masked: the real keys with made-up values, read-only";
const REAL = "Real: the VM can read and change it, and the model may see its values";
/** JSON-RPC's message for an unknown method. */
const METHOD_NOT_FOUND = "Method not found";

/** What the VM gets of a file, in each state that a secret can have. */
const OUTCOMES: Partial<Record<SecretStatus["state"], string>> = {
  open: "The VM can read the real file",
  masked: "The VM reads a masked copy",
  committed: "The VM reads the version that git has, without your changes",
};

/** Returns what the VM gets of `path`, or `undefined` if the vmtool that runs it is too old to say. */
export async function inspectSecret(sandbox: Sandbox, path: string): Promise<SecretStatus | undefined> {
  try {
    return parseSecretStatus(await sandbox.call("unstable/inspectSecret", { path }));
  } catch (error) {
    if ((error as Error).message === METHOD_NOT_FOUND) return undefined;
    throw error;
  }
}

/** Asks the user how to open a secret, opens it, and reports what the VM then gets. */
export async function offerSecret(sandbox: Sandbox, secret: SecretStatus, ui: ExtensionContext["ui"]): Promise<void> {
  const name = escapeInvisible(secret.path);
  const choices = secret.canMask ? [NO, MASKED, REAL] : [NO, REAL];
  const answer = await ui.select(`${name} may hold secrets. Open it to the VM for this session?`, choices);
  if (answer !== MASKED && answer !== REAL) {
    ui.notify(`Nothing was changed. ${describe(secret)}`, "info");
    return;
  }
  const params = { path: secret.path, access: answer === MASKED ? "masked" : "real" };
  const opened = parseSecretStatus(await sandbox.call("unstable/openSecret", params));
  ui.notify(`${describe(opened)}\nThis lasts until the session ends. Ask the model to try again.`, "info");
}

function describe({ state, path }: SecretStatus): string {
  return `${OUTCOMES[state] ?? "The VM cannot read the file"}: ${escapeInvisible(path)}`;
}
