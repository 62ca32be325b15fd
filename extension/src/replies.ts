// Checks and bounds what `vmtool serve` sends. All of it may come from the guest, which is hostile.

export type Machine = "kvm" | "qemu";

export interface Info {
  id: string;
  machine: Machine;
  hostWorkspace: string;
  guestWorkspace: string;
  shell: string;
  /** Exact host paths, whose last parts the guest chose. */
  refused: string[];
  warnings: string[];
  allowedHosts: string[];
  published: Published[];
}

export interface Published {
  hostPort: number;
  guestPort: number;
}

export interface Undoing {
  calls: string[];
  summary: string;
  obstacles: string[];
  obstacleCount: number;
  /** How many of `calls` belong to other sessions. */
  foreignCallCount: number;
  /** The undo's own name, if it has been carried out. */
  done?: string;
  note: string;
}

export interface Image {
  data: string;
  mimeType: string;
}

export interface ToolReply {
  text: string;
  image?: Image;
  details?: Record<string, unknown>;
  isError: boolean;
}

export interface ExecReply {
  exitCode: number | null;
  timedOut: boolean;
  aborted: boolean;
  notes: string[];
}

const MAX_DISPLAY_LENGTH = 8 * 1024;
/** Well above the tools' own cap of 50 KiB, which does not count notices. */
const MAX_TEXT_LENGTH = 256 * 1024;
const MAX_DIFF_LENGTH = 4 * 1024 * 1024;
const MAX_NOTES = 16;
const IMAGE_TYPES = ["image/jpeg", "image/png", "image/gif", "image/webp", "image/bmp"];

type Check = (value: unknown) => unknown;

const TRUNCATION: Record<string, Check> = {
  content: (value) => bounded(value, MAX_TEXT_LENGTH),
  truncated: boolean,
  truncatedBy: (value) => oneOf(value, ["lines", "bytes", null]),
  totalLines: number,
  totalBytes: number,
  outputLines: number,
  outputBytes: number,
  lastLinePartial: boolean,
  firstLineExceedsLimit: boolean,
  maxLines: number,
  maxBytes: number,
};

/** Not `fullOutputPath`: a guest that could set it could name a host file to be exposed. */
const DETAILS: Record<string, Check> = {
  truncation: (value) => knownFields(value, TRUNCATION),
  diff: (value) => bounded(value, MAX_DIFF_LENGTH),
  patch: (value) => bounded(value, MAX_DIFF_LENGTH),
  firstChangedLine: number,
  matchLimitReached: number,
  resultLimitReached: number,
  entryLimitReached: number,
  linesTruncated: boolean,
};

export function parseInfo(reply: unknown): Info {
  const { id, machine, hostWorkspace, guestWorkspace, shell, refused = [], warnings = [] } = record(reply);
  const { allowedHosts = [], published = [] } = record(reply);
  return {
    id: displayText(id),
    machine: oneOf<Machine>(machine, ["kvm", "qemu"]),
    hostWorkspace: displayText(hostWorkspace),
    guestWorkspace: displayText(guestWorkspace),
    shell: displayText(shell),
    refused: array(refused).map(string),
    warnings: array(warnings).map(displayText),
    allowedHosts: array(allowedHosts).map(displayText),
    published: array(published).map(parsePublished),
  };
}

export function parsePublished(reply: unknown): Published {
  const { hostPort, guestPort } = record(reply);
  return { hostPort: number(hostPort), guestPort: number(guestPort) };
}

export function parseUndoing(reply: unknown): Undoing {
  const { calls, summary, obstacles, obstacleCount, foreignCallCount, done, note } = record(reply);
  return {
    calls: array(calls).map(displayText),
    summary: displayText(summary),
    obstacles: array(obstacles).map(displayText),
    obstacleCount: number(obstacleCount),
    foreignCallCount: number(foreignCallCount),
    done: done === null ? undefined : displayText(done),
    note: displayText(note),
  };
}

/** `text` is not yet safe to print. */
export function parseDiff(reply: unknown): { call: string; text: string; remarks: string[] } {
  const { call, text, remarks } = record(reply);
  return { call: displayText(call ?? ""), text: string(text), remarks: array(remarks).map(displayText) };
}

export function parseToolReply(reply: unknown): ToolReply {
  const { content, details, isError } = record(reply);
  const [first, second] = array(content);
  return {
    text: bounded(record(first).text, MAX_TEXT_LENGTH),
    image: second === undefined ? undefined : parseImage(second),
    details: details === undefined ? undefined : knownFields(details, DETAILS),
    isError: boolean(isError),
  };
}

export function parseExecReply(reply: unknown): ExecReply {
  const { exitCode, timedOut, aborted, notes } = record(reply);
  return {
    exitCode: exitCode === null ? null : number(exitCode),
    timedOut: boolean(timedOut),
    aborted: boolean(aborted),
    notes: array(notes).slice(0, MAX_NOTES).map(displayText),
  };
}

function parseImage(block: unknown): Image {
  const { data, mimeType } = record(block);
  return { data: string(data), mimeType: oneOf(mimeType, IMAGE_TYPES) };
}

/** A short text that is safe to print. */
export function displayText(value: unknown): string {
  return printable(bounded(value, MAX_DISPLAY_LENGTH));
}

/** Drops the control characters with which a text could command the terminal. */
export function printable(text: string): string {
  return text.replace(/[^\P{Cc}\n\t]/gu, "");
}

/** Spells out line breaks and whatever else could make a name pass for another. */
export function oneLine(text: string): string {
  return text.replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (character) => `\\u{${character.codePointAt(0)?.toString(16)}}`);
}

function bounded(value: unknown, length: number): string {
  const text = string(value);
  return text.length > length ? `${text.slice(0, length).toWellFormed()}\n\n[vmtool: This text was cut short.]` : text;
}

function knownFields(value: unknown, checks: Record<string, Check>): Record<string, unknown> {
  const fields = record(value);
  const present = Object.entries(checks).filter(([name]) => fields[name] !== undefined);
  return Object.fromEntries(present.map(([name, check]) => [name, check(fields[name])]));
}

export function record(value: unknown): Record<string, unknown> {
  return typeof value === "object" && value !== null ? (value as Record<string, unknown>) : malformed("an object");
}

export function string(value: unknown): string {
  return typeof value === "string" ? value : malformed("a string");
}

export function number(value: unknown): number {
  return typeof value === "number" ? value : malformed("a number");
}

function boolean(value: unknown): boolean {
  return typeof value === "boolean" ? value : malformed("a boolean");
}

function array(value: unknown): unknown[] {
  return Array.isArray(value) ? value : malformed("an array");
}

function oneOf<T>(value: unknown, allowed: T[]): T {
  return allowed.includes(value as T) ? (value as T) : malformed(`one of ${JSON.stringify(allowed)}`);
}

function malformed(expected: string): never {
  throw new Error(`vmtool sent a malformed reply: expected ${expected}`);
}
