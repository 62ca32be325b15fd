// Runs one command in the VM, following the conventions of Pi's `BashOperations`.

import type { BashOperations } from "@earendil-works/pi-coding-agent";
import { withoutPreload } from "./child-pi.ts";
import { CONFIGURED_TIMEOUT_NOTE } from "./notes.ts";
import { OutputCap } from "./output-cap.ts";
import { parseExecReply } from "./replies.ts";
import type { Sandbox } from "./sandbox.ts";

/** The longest timeout that Pi accepts, which is the limit of Node's timers. */
const MAX_TIMEOUT_MS = 2 ** 31 - 1;

/**
 * Runs `command`, and returns its exit code.
 *
 * Pi expects a timeout or an abort to be thrown, as an error with a fixed message. The notes for the model are
 * therefore appended to `notes` instead of being returned.
 */
export async function exec(
  sandbox: Sandbox,
  command: string,
  { onData, signal, timeout, env }: Parameters<BashOperations["exec"]>[2],
  notes: string[],
): Promise<{ exitCode: number | null }> {
  checkTimeout(timeout);
  const output = new OutputCap(onData);
  const options = { signal, awaitCancel: true, onOutput: (data: Buffer) => output.push(data) };
  let answer: unknown;
  try {
    answer = await sandbox.call("exec", { command, timeout, env: env && withoutPreload(env) }, options);
  } catch (error) {
    throw signal?.aborted ? new Error("aborted") : error;
  } finally {
    notes.push(...output.finish());
  }
  const reply = parseExecReply(answer);
  notes.push(...sandbox.takeNotes(), ...reply.notes);
  if (reply.aborted || signal?.aborted) throw new Error("aborted");
  if (reply.timedOut) {
    if (timeout !== undefined) throw new Error(`timeout:${timeout}`);
    notes.push(CONFIGURED_TIMEOUT_NOTE);
  }
  return { exitCode: reply.exitCode };
}

/** Rejects the same timeouts as Pi's own shell, with the same messages. */
function checkTimeout(seconds: number | undefined): void {
  if (seconds === undefined) return;
  if (!Number.isFinite(seconds) || seconds <= 0) throw new Error("Invalid timeout: must be a finite number of seconds");
  if (seconds * 1000 > MAX_TIMEOUT_MS) throw new Error(`Invalid timeout: maximum is ${MAX_TIMEOUT_MS / 1000} seconds`);
}
