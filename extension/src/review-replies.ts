// Parses the replies about held changes and forks. Their texts come from the guest, which is not trusted.

import { asArray, asBoolean, asDisplayText, asNumber, asRecord, asString } from "./validate.ts";

/** A diff, and the digest with which a decision refers to it. */
export interface ReviewedDiff {
  /** The whole diff, which is not safe to print. It is missing if it is too long. */
  diff?: string;
  digest: string;
}

/** The reply to `unstable/reviewHeld`. */
export interface HeldReview extends ReviewedDiff {
  count: number;
  /** A line for each of the first few changes. */
  files: string[];
  /** What cannot be accepted as it is, and why. */
  remarks: string[];
}

/** A file or folder of a fork that can be merged. */
export interface ForkChoice {
  path: string;
  label: string;
}

/** The reply to `unstable/reviewFork`. */
export interface ForkReview {
  name: string;
  choices: ForkChoice[];
  /** A line for each branch that would arrive. */
  branches: string[];
  /** The conflicts, and what else would not simply arrive. */
  remarks: string[];
  hasConflicts: boolean;
  digest: string;
}

export function parseReviewedDiff(reply: unknown): ReviewedDiff {
  const { diff, digest } = asRecord(reply);
  return { diff: diff === null ? undefined : asString(diff), digest: asString(digest) };
}

export function parseHeldReview(reply: unknown): HeldReview {
  const { count, files, remarks } = asRecord(reply);
  return { ...parseReviewedDiff(reply), count: asNumber(count), files: asTexts(files), remarks: asTexts(remarks) };
}

/** Parses the reply to `unstable/settleHeld`: a message for the user, and a note for the model. */
export function parseSettlement(reply: unknown): { message: string; note: string } {
  const { message, note } = asRecord(reply);
  return { message: asDisplayText(message), note: asDisplayText(note) };
}

export function parseForkReview(reply: unknown): ForkReview {
  const { name, choices, branches, remarks, hasConflicts, digest } = asRecord(reply);
  return {
    name: asDisplayText(name),
    choices: asArray(choices).map(parseForkChoice),
    branches: asTexts(branches),
    remarks: asTexts(remarks),
    hasConflicts: asBoolean(hasConflicts),
    digest: asString(digest),
  };
}

/** Parses the reply to `unstable/mergeFork`: a message for the user, and whether the merge has held a guarded file. */
export function parseMergeReply(reply: unknown): { message: string; hasHeld: boolean } {
  const { message, hasHeld } = asRecord(reply);
  return { message: asDisplayText(message), hasHeld: asBoolean(hasHeld) };
}

function parseForkChoice(value: unknown): ForkChoice {
  const { path, label } = asRecord(value);
  return { path: asString(path), label: asDisplayText(label) };
}

function asTexts(value: unknown): string[] {
  return asArray(value).map(asDisplayText);
}
