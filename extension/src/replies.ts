// Parses the replies of `vmtool serve`, checking their types and limiting their sizes.
//
// Any part of a reply may come from the guest, which is not trusted.

import {
  asArray,
  asBoolean,
  asBoundedString,
  asDisplayText,
  asNumber,
  asOneOf,
  asRecord,
  asString,
  type FieldValidators,
  pickKnownFields,
} from "./validate.ts";

/** What runs the VM. */
export type Machine = "kvm" | "qemu";

/** The reply to `info`. */
export interface SessionInfo {
  id: string;
  machine: Machine;
  hostWorkspace: string;
  guestWorkspace: string;
  shell: string;
  /**
   * The host paths that the guard has refused. The guest chose their last components, and they are not safe to print.
   */
  refused: string[];
  warnings: string[];
  allowedHosts: string[];
  /** The hosts that are mapped to another address, which the VM can reach too. */
  mappedHosts: string[];
  published: PublishedPort[];
  /** The name of the fork that the session works in. */
  fork?: string;
  /** How many held changes wait for the user. */
  held: number;
}

/** A port on the host's loopback, and the guest's port to which it is forwarded. */
export interface PublishedPort {
  hostPort: number;
  guestPort: number;
}

const SECRET_STATES = ["open", "folder", "hidden", "masked", "committed", "denied", "unshared"] as const;

/** The reply to `unstable/inspectSecret` and `unstable/openSecret`. */
export interface SecretStatus {
  /** Where the path leads on the host. The guest may have chosen it, and it is not safe to print. */
  path: string;
  /** What the guest gets of it. */
  state: (typeof SECRET_STATES)[number];
  /** Whether it is hidden, and could be masked instead. */
  canMask: boolean;
}

/** The reply to `unstable/undo`, both for a preview and for an undo that was carried out. */
export interface UndoReply {
  /** The calls that the undo covers. */
  calls: string[];
  summary: string;
  /** The first of the conflicts that keep it from being carried out. */
  obstacles: string[];
  /** The total number of those conflicts. */
  obstacleCount: number;
  /** How many of `calls` belong to other sessions. */
  foreignCallCount: number;
  /** The name under which the journal recorded the undo, if it was carried out. */
  done?: string;
  /** What to tell the model about the undo. */
  note: string;
}

/** The reply to `unstable/diff`. */
export interface DiffReply {
  call: string;
  /** The diff, which is not safe to print. */
  text: string;
  remarks: string[];
}

/** An image that the read tool has returned. */
export interface ImageContent {
  /** The image file in base64. */
  data: string;
  mimeType: string;
}

/** The reply to a call of a file tool. */
export interface ToolReply {
  text: string;
  image?: ImageContent;
  details?: Record<string, unknown>;
  isError: boolean;
}

/** The reply to `exec`. The command's output arrives separately, in notifications. */
export interface ExecReply {
  /** This is null if the command timed out or was aborted. */
  exitCode: number | null;
  timedOut: boolean;
  aborted: boolean;
  notes: string[];
}

/** The limit on a tool's text. It is well above the tools' own limit of 50 KiB, which does not count notices. */
const MAX_TEXT_LENGTH = 256 * 1024;
const MAX_DIFF_LENGTH = 4 * 1024 * 1024;
const MAX_NOTES = 16;
const IMAGE_TYPES = ["image/jpeg", "image/png", "image/gif", "image/webp", "image/bmp"];

/** The fields of `details.truncation` that are passed on to Pi. */
const TRUNCATION_FIELDS: FieldValidators = {
  content: (value) => asBoundedString(value, MAX_TEXT_LENGTH),
  truncated: asBoolean,
  truncatedBy: (value) => asOneOf(value, ["lines", "bytes", null]),
  totalLines: asNumber,
  totalBytes: asNumber,
  outputLines: asNumber,
  outputBytes: asNumber,
  lastLinePartial: asBoolean,
  firstLineExceedsLimit: asBoolean,
  maxLines: asNumber,
  maxBytes: asNumber,
};

/**
 * The fields of `details` that are passed on to Pi.
 *
 * `fullOutputPath` is left out on purpose. The file that it names is copied into the guest, so a guest that could set
 * it could read a host file.
 */
const DETAILS_FIELDS: FieldValidators = {
  truncation: (value) => pickKnownFields(value, TRUNCATION_FIELDS),
  diff: (value) => asBoundedString(value, MAX_DIFF_LENGTH),
  patch: (value) => asBoundedString(value, MAX_DIFF_LENGTH),
  firstChangedLine: asNumber,
  matchLimitReached: asNumber,
  resultLimitReached: asNumber,
  entryLimitReached: asNumber,
  linesTruncated: asBoolean,
};

export function parseInfo(reply: unknown): SessionInfo {
  const { id, machine, hostWorkspace, guestWorkspace, shell, refused = [], warnings = [] } = asRecord(reply);
  const { allowedHosts = [], mappedHosts = [], published = [], fork, held = 0 } = asRecord(reply);
  return {
    id: asDisplayText(id),
    machine: asOneOf<Machine>(machine, ["kvm", "qemu"]),
    hostWorkspace: asDisplayText(hostWorkspace),
    guestWorkspace: asDisplayText(guestWorkspace),
    shell: asDisplayText(shell),
    refused: asArray(refused).map(asString),
    warnings: asArray(warnings).map(asDisplayText),
    allowedHosts: asArray(allowedHosts).map(asDisplayText),
    mappedHosts: asArray(mappedHosts).map(asDisplayText),
    published: asArray(published).map(parsePublishedPort),
    fork: fork === undefined ? undefined : asDisplayText(fork),
    held: asNumber(held),
  };
}

export function parsePublishedPort(reply: unknown): PublishedPort {
  const { hostPort, guestPort } = asRecord(reply);
  return { hostPort: asNumber(hostPort), guestPort: asNumber(guestPort) };
}

export function parseSecretStatus(reply: unknown): SecretStatus {
  const { path, state, canMask } = asRecord(reply);
  return { path: asString(path), state: asOneOf(state, [...SECRET_STATES]), canMask: asBoolean(canMask) };
}

export function parseUndoReply(reply: unknown): UndoReply {
  const { calls, summary, obstacles, obstacleCount, foreignCallCount, done, note } = asRecord(reply);
  return {
    calls: asArray(calls).map(asDisplayText),
    summary: asDisplayText(summary),
    obstacles: asArray(obstacles).map(asDisplayText),
    obstacleCount: asNumber(obstacleCount),
    foreignCallCount: asNumber(foreignCallCount),
    done: done === null ? undefined : asDisplayText(done),
    note: asDisplayText(note),
  };
}

export function parseDiffReply(reply: unknown): DiffReply {
  const { call, text, remarks } = asRecord(reply);
  return { call: asDisplayText(call ?? ""), text: asString(text), remarks: asArray(remarks).map(asDisplayText) };
}

export function parseToolReply(reply: unknown): ToolReply {
  const { content, details, isError } = asRecord(reply);
  const [first, second] = asArray(content);
  return {
    text: asBoundedString(asRecord(first).text, MAX_TEXT_LENGTH),
    image: second === undefined ? undefined : parseImage(second),
    details: details === undefined ? undefined : pickKnownFields(details, DETAILS_FIELDS),
    isError: asBoolean(isError),
  };
}

export function parseExecReply(reply: unknown): ExecReply {
  const { exitCode, timedOut, aborted, notes } = asRecord(reply);
  return {
    exitCode: exitCode === null ? null : asNumber(exitCode),
    timedOut: asBoolean(timedOut),
    aborted: asBoolean(aborted),
    notes: asArray(notes).slice(0, MAX_NOTES).map(asDisplayText),
  };
}

function parseImage(block: unknown): ImageContent {
  const { data, mimeType } = asRecord(block);
  return { data: asString(data), mimeType: asOneOf(mimeType, IMAGE_TYPES) };
}
