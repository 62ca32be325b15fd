// Sandboxes a Pi that another extension starts, as a subagent is.
//
// Pi hands no extension on to its children. So Node is told to preload a script in them, which adds this one.

import { realpathSync } from "node:fs";
import { fileURLToPath } from "node:url";

const PRELOAD = `--require "${fileURLToPath(new URL("child-preload.cjs", import.meta.url)).replace(/["\\]/g, "\\$&")}"`;

/** A Pi that was compiled with Bun preloads nothing. */
export const canSandboxChildren = process.versions.bun === undefined;

export function sandboxChildren(): void {
  const options = process.env.NODE_OPTIONS;
  if (!options?.includes(PRELOAD)) process.env.NODE_OPTIONS = options ? `${options} ${PRELOAD}` : PRELOAD;
  try {
    if (process.env.PI_CODING_AGENT) process.env.VMTOOL_PI_ENTRY = realpathSync(process.argv[1] ?? "");
  } catch {
    // The script then goes by the name of Pi's package alone.
  }
}

export function isChild(): boolean {
  return process.env.VMTOOL_PI_IS_CHILD !== undefined;
}

/** The environment as it was before, for the guest, which does not have the script. */
export function withoutPreload(env: NodeJS.ProcessEnv): NodeJS.ProcessEnv {
  const { NODE_OPTIONS: options, VMTOOL_PI_ENTRY: _entry, VMTOOL_PI_IS_CHILD: _isChild, ...rest } = env;
  const original = options?.replace(/ ?--require "(?:[^"\\]|\\.)*\/child-preload\.cjs"/g, "");
  return original ? { ...rest, NODE_OPTIONS: original } : rest;
}
