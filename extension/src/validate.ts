// Checks the types and lengths of untrusted JSON values. Each function returns the value, or throws if it is malformed.

import { TEXT_TRUNCATED_NOTE } from "./notes.ts";
import { stripControlCharacters } from "./sanitize.ts";

const MAX_DISPLAY_LENGTH = 8 * 1024;

/** The validator for each field of an object. */
export type FieldValidators = Record<string, (value: unknown) => unknown>;

export function asRecord(value: unknown): Record<string, unknown> {
  if (typeof value !== "object" || value === null) throw malformed("an object");
  return value as Record<string, unknown>;
}

export function asString(value: unknown): string {
  if (typeof value !== "string") throw malformed("a string");
  return value;
}

export function asNumber(value: unknown): number {
  if (typeof value !== "number") throw malformed("a number");
  return value;
}

export function asBoolean(value: unknown): boolean {
  if (typeof value !== "boolean") throw malformed("a boolean");
  return value;
}

export function asArray(value: unknown): unknown[] {
  if (!Array.isArray(value)) throw malformed("an array");
  return value;
}

export function asOneOf<T>(value: unknown, allowed: T[]): T {
  if (!allowed.includes(value as T)) throw malformed(`one of ${JSON.stringify(allowed)}`);
  return value as T;
}

/** Returns a string. If it is longer than `maxLength`, it is truncated and a note says so. */
export function asBoundedString(value: unknown, maxLength: number): string {
  const text = asString(value);
  if (text.length <= maxLength) return text;
  return `${text.slice(0, maxLength).toWellFormed()}\n\n${TEXT_TRUNCATED_NOTE}`;
}

/** Returns a short string that is safe to print. */
export function asDisplayText(value: unknown): string {
  return stripControlCharacters(asBoundedString(value, MAX_DISPLAY_LENGTH));
}

/** Returns a copy of an object with only the fields that have a validator. Every field is optional. */
export function pickKnownFields(value: unknown, validators: FieldValidators): Record<string, unknown> {
  const fields = asRecord(value);
  const known: Record<string, unknown> = {};
  for (const [name, validate] of Object.entries(validators)) {
    if (fields[name] !== undefined) known[name] = validate(fields[name]);
  }
  return known;
}

function malformed(expected: string): Error {
  return new Error(`vmtool sent a malformed reply: expected ${expected}`);
}
