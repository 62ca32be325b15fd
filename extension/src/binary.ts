// Finds the vmtool binary and builds its command lines.

import { accessSync, constants, readFileSync, realpathSync, statSync } from "node:fs";
import { delimiter, isAbsolute, join, relative, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { isChildPi, withoutPreload } from "./child-pi.ts";

/** How to start `vmtool serve`. */
export interface ServeCommand {
  program: string;
  args: string[];
  env: NodeJS.ProcessEnv;
}

/** Returns the command that serves `workspace`. Throws if there is no binary, or if the options are invalid. */
export function serveCommand(workspace: string): ServeCommand {
  const program = findProgram(workspace);
  if (!program) throw new Error("vmtool was not found. Put it on PATH, outside the workspace, or set VMTOOL_BIN.");
  if (!isExecutableFile(program)) {
    throw new Error(`VMTOOL_BIN is ${program}, which is not an executable file. Set it to vmtool's path.`);
  }
  const env = {
    ...withoutPreload(process.env),
    // This lets vmtool guard this copy of the extension, in case it is inside a share.
    VMTOOL_EXTENSION: fileURLToPath(new URL("..", import.meta.url)),
    VMTOOL_DEFAULT_WORKDIR: "auto",
  };
  let options = vmOptions();
  // A child Pi cannot publish the same host ports as its parent.
  if (isChildPi()) options = options.filter((option) => !option.startsWith("--publish="));
  return { program, args: ["serve", "--workspace", workspace, ...options], env };
}

/** Returns the command line with which the user can start Pi with the same workspace and options. */
export function piCommand(workspace: string): string[] {
  const program = findProgram(workspace);
  // The full path is needed only if `PATH` would not find the same binary.
  const name = program && realPath(program) !== findOnPath(workspace) ? program : "vmtool";
  return [name, "pi", `--workspace=${workspace}`, ...(tryOrUndefined(vmOptions) ?? [])];
}

/** Finds the binary: by `VMTOOL_BIN`, else by the recorded path, else on `PATH`. */
function findProgram(workspace: string): string | undefined {
  const configured = process.env.VMTOOL_BIN;
  return configured ? resolve(configured) : (recordedProgram() ?? findOnPath(workspace));
}

/** Returns the path of the binary that unpacked this copy of the extension, if it still exists. */
function recordedProgram(): string | undefined {
  const file = new URL("../vmtool-path", import.meta.url);
  const path = tryOrUndefined(() => readFileSync(file, "utf8").replace(/\n$/, ""));
  return path && isAbsolute(path) && isExecutableFile(path) ? path : undefined;
}

/**
 * Finds vmtool in an absolute folder of `PATH`, and returns its real path.
 *
 * Anything in the workspace, or reached through a symlink in it, is skipped, because the guest could have put it there.
 */
function findOnPath(workspace: string): string | undefined {
  const workspacePaths = [workspace, realPath(workspace)];
  const inWorkspace = (path: string): boolean =>
    workspacePaths.some((root) => relative(root, path).split("/")[0] !== "..");
  return (process.env.PATH ?? "")
    .split(delimiter)
    .filter((folder) => isAbsolute(folder) && !inWorkspace(folder) && !inWorkspace(realPath(folder)))
    .map((folder) => realPath(join(folder, "vmtool")))
    .find((path) => isExecutableFile(path) && !inWorkspace(path));
}

/** Returns the extra options for `vmtool serve` from `VMTOOL_SERVE_ARGS`. Throws if that variable is malformed. */
export function vmOptions(): string[] {
  const options = tryOrUndefined((): unknown => JSON.parse(process.env.VMTOOL_SERVE_ARGS || "[]"));
  if (Array.isArray(options) && options.every((option) => typeof option === "string")) return options;
  throw new Error('VMTOOL_SERVE_ARGS must be a JSON array of strings, such as ["--memory", "2G"].');
}

function isExecutableFile(path: string): boolean {
  try {
    accessSync(path, constants.X_OK);
    return statSync(path).isFile();
  } catch {
    return false;
  }
}

/** Resolves the symlinks in `path`, or returns it unchanged if that fails. */
function realPath(path: string): string {
  return tryOrUndefined(() => realpathSync(path)) ?? path;
}

function tryOrUndefined<T>(action: () => T): T | undefined {
  try {
    return action();
  } catch {
    return undefined;
  }
}
