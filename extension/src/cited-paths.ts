// Finds the host files that Pi itself names to the model, which the guest must therefore be able to read.
//
// No path is taken from a tool's output or from the model's text, because the guest could name any host file there.

import { tmpdir } from "node:os";
import { basename, dirname, join } from "node:path";
import {
  getDocsPath,
  getExamplesPath,
  getReadmePath,
  type SessionEntry,
  type Skill,
} from "@earendil-works/pi-coding-agent";

/** The type of the session entry that records the path of a command's log, when the command's result lacks it. */
export const LOG_ENTRY_TYPE = "vmtool-log";

/** Matches the name of a file in which Pi saves the full output of a truncated result. */
const LOG_NAME = /^pi-[a-z-]+-[0-9a-f]+\.[a-z]+$/;
const PASTED_IMAGE_NAME = /pi-clipboard-[0-9a-f-]{36}\.[a-z]+/g;

/** Returns the paths of Pi's documentation, and of the skills that the model may use or that `prompt` names. */
export function skillAndDocPaths(skills: Skill[], prompt: string): string[] {
  const skillPaths = skills
    .filter(({ disableModelInvocation, filePath }) => !disableModelInvocation || prompt.includes(filePath))
    // A `SKILL.md` has a folder of its own. Any other skill file may be next to unrelated files, so only it is exposed.
    .map(({ filePath }) => (basename(filePath) === "SKILL.md" ? dirname(filePath) : filePath));
  return [getReadmePath(), getDocsPath(), getExamplesPath(), ...skillPaths];
}

/** Returns the logs and pasted images that one entry of Pi's session refers to. */
export function pathsInEntry(entry: SessionEntry): string[] {
  if (entry.type === "custom" && entry.customType === LOG_ENTRY_TYPE) return logPaths(entry.data);
  if (entry.type !== "message") return [];
  const { message } = entry;
  switch (message.role) {
    case "bashExecution":
      return logPaths(message);
    case "toolResult":
      return logPaths(message.details);
    case "user":
      if (typeof message.content === "string") return pastedImages(message.content);
      return message.content.flatMap((block) => (block.type === "text" ? pastedImages(block.text) : []));
    default:
      return [];
  }
}

/** Returns the paths of the pasted images in `userInput`. Pi saves them in the temporary folder. */
export function pastedImages(userInput: string): string[] {
  const paths = (userInput.match(PASTED_IMAGE_NAME) ?? []).map((name) => join(tmpdir(), name));
  return paths.filter((path) => userInput.includes(path));
}

/** Returns the `fullOutputPath` of `details` if it is named like one of Pi's logs, and otherwise an empty list. */
function logPaths(details: unknown): string[] {
  const path = (details as { fullOutputPath?: unknown } | null | undefined)?.fullOutputPath;
  return typeof path === "string" && LOG_NAME.test(basename(path)) ? [path] : [];
}
