// Finds the vmtool binary and builds its command lines.

import { accessSync, constants, readFileSync, realpathSync, statSync } from "node:fs";
import { delimiter, isAbsolute, join, relative, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { isChild, withoutPreload } from "./child-pi.ts";

export interface Command {
  program: string;
  args: string[];
  env: NodeJS.ProcessEnv;
}

export function serveCommand(workspace: string): Command {
  const program = findProgram(workspace);
  if (!program) throw new Error("vmtool was not found. Put it on PATH, outside the workspace, or set VMTOOL_BIN.");
  if (!isProgram(program)) throw new Error(`VMTOOL_BIN is ${program}, which is no program. Set it to vmtool's path.`);
  // So that vmtool can guard this copy, should it lie in a share.
  const env = { ...withoutPreload(process.env), VMTOOL_EXTENSION: fileURLToPath(new URL("..", import.meta.url)) };
  // The parent's VM has those ports.
  const options = vmOptions().filter((option) => !(isChild() && option.startsWith("--publish=")));
  return { program, args: ["serve", "--workspace", workspace, ...options], env };
}

/** What the user types to start Pi in a VM like this one. */
export function piCommand(workspace: string): string[] {
  const program = findProgram(workspace);
  const name = program && real(program) !== onPath(workspace) ? program : "vmtool";
  return [name, "pi", `--workspace=${workspace}`, ...(attempt(vmOptions) ?? [])];
}

function findProgram(workspace: string): string | undefined {
  const named = process.env.VMTOOL_BIN;
  return named ? resolve(named) : (recorded() ?? onPath(workspace));
}

/** The binary that unpacked this copy of the extension, if it is still there. */
function recorded(): string | undefined {
  const path = attempt(() => readFileSync(new URL("../vmtool-path", import.meta.url), "utf8").replace(/\n$/, ""));
  return path && isAbsolute(path) && isProgram(path) ? path : undefined;
}

/** The guest can write the workspace, so a program in there, or behind a link in there, could be the guest's. */
function onPath(workspace: string): string | undefined {
  const spellings = [workspace, real(workspace)];
  const inWorkspace = (path: string): boolean => spellings.some((root) => relative(root, path).split("/")[0] !== "..");
  return (process.env.PATH ?? "")
    .split(delimiter)
    .filter((folder) => isAbsolute(folder) && !inWorkspace(folder) && !inWorkspace(real(folder)))
    .map((folder) => real(join(folder, "vmtool")))
    .find((path) => isProgram(path) && !inWorkspace(path));
}

export function vmOptions(): string[] {
  const options = attempt((): unknown => JSON.parse(process.env.VMTOOL_SERVE_ARGS || "[]"));
  if (Array.isArray(options) && options.every((option) => typeof option === "string")) return options;
  throw new Error('VMTOOL_SERVE_ARGS must be a JSON array of strings, such as ["--memory", "2G"].');
}

function isProgram(path: string): boolean {
  try {
    accessSync(path, constants.X_OK);
    return statSync(path).isFile();
  } catch {
    return false;
  }
}

function real(path: string): string {
  return attempt(() => realpathSync(path)) ?? path;
}

function attempt<T>(action: () => T): T | undefined {
  try {
    return action();
  } catch {
    return undefined;
  }
}
