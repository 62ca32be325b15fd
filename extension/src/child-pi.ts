// Sandboxes a Pi that another extension starts, such as a subagent.
//
// Pi does not pass its extensions on to child processes. So `NODE_OPTIONS` makes Node preload `child-preload.cjs` in
// them, and that script adds this extension to a child Pi's arguments.

import { realpathSync } from "node:fs";
import { fileURLToPath } from "node:url";

const PRELOAD_SCRIPT = fileURLToPath(new URL("child-preload.cjs", import.meta.url));
/** The option that preloads the script, quoted for `NODE_OPTIONS`. */
const PRELOAD_OPTION = `--require "${PRELOAD_SCRIPT.replace(/["\\]/g, "\\$&")}"`;
/** Matches that option for any copy of the extension. */
const ANY_PRELOAD_OPTION = / ?--require "(?:[^"\\]|\\.)*\/child-preload\.cjs"/g;

/** Whether the preload works. It does not in a Pi that was compiled with Bun. */
export const canSandboxChildren = process.versions.bun === undefined;

/** Sets up this process's environment so that every child Pi loads the extension. */
export function sandboxChildren(): void {
  const options = process.env.NODE_OPTIONS;
  if (!options?.includes(PRELOAD_OPTION)) {
    process.env.NODE_OPTIONS = options ? `${options} ${PRELOAD_OPTION}` : PRELOAD_OPTION;
  }
  try {
    // The script recognises a child Pi by comparing its entry script with this one.
    if (process.env.PI_CODING_AGENT) process.env.VMTOOL_PI_ENTRY = realpathSync(process.argv[1] ?? "");
  } catch {
    // The script then recognises Pi only by the name of its package.
  }
}

/** Whether this Pi got the extension from the preload script. */
export function isChildPi(): boolean {
  return process.env.VMTOOL_PI_IS_CHILD !== undefined;
}

/** Returns `env` without the settings for the preload, since the guest does not have the script. */
export function withoutPreload(env: NodeJS.ProcessEnv): NodeJS.ProcessEnv {
  const { NODE_OPTIONS: options, VMTOOL_PI_ENTRY: _entry, VMTOOL_PI_IS_CHILD: _isChild, ...rest } = env;
  const original = options?.replace(ANY_PRELOAD_OPTION, "");
  return original ? { ...rest, NODE_OPTIONS: original } : rest;
}
