// The host files that Pi itself hands the model, which the guest therefore has to be able to read.
//
// None is taken from a tool's output or the model's text: the guest could name any host file there.

import { tmpdir } from "node:os";
import { basename, dirname, join } from "node:path";
import {
  getDocsPath,
  getExamplesPath,
  getReadmePath,
  type SessionEntry,
  type Skill,
} from "@earendil-works/pi-coding-agent";

/** A session entry that records the log of a command whose result does not. */
export const LOG_ENTRY = "vmtool-log";

const LOG_NAME = /^pi-[a-z-]+-[0-9a-f]+\.[a-z]+$/;
const PASTED_IMAGE_NAME = /pi-clipboard-[0-9a-f-]{36}\.[a-z]+/g;

export function skillAndDocPaths(skills: Skill[], prompt: string): string[] {
  const skillPaths = skills
    .filter(({ disableModelInvocation, filePath }) => !disableModelInvocation || prompt.includes(filePath))
    // Any other file may lie among unrelated ones.
    .map(({ filePath }) => (basename(filePath) === "SKILL.md" ? dirname(filePath) : filePath));
  return [getReadmePath(), getDocsPath(), getExamplesPath(), ...skillPaths];
}

export function pathsInEntry(entry: SessionEntry): string[] {
  if (entry.type === "custom" && entry.customType === LOG_ENTRY) return logOf(entry.data);
  if (entry.type !== "message") return [];
  const { message } = entry;
  switch (message.role) {
    case "bashExecution":
      return logOf(message);
    case "toolResult":
      return logOf(message.details);
    case "user":
      if (typeof message.content === "string") return pastedImages(message.content);
      return message.content.flatMap((block) => (block.type === "text" ? pastedImages(block.text) : []));
    default:
      return [];
  }
}

export function pastedImages(userInput: string): string[] {
  const paths = (userInput.match(PASTED_IMAGE_NAME) ?? []).map((name) => join(tmpdir(), name));
  return paths.filter((path) => userInput.includes(path));
}

function logOf(details: unknown): string[] {
  const path = (details as { fullOutputPath?: unknown } | null | undefined)?.fullOutputPath;
  return typeof path === "string" && LOG_NAME.test(basename(path)) ? [path] : [];
}
