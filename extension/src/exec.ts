// Runs one command in the VM, by the conventions of Pi's `BashOperations`.

import type { BashOperations } from "@earendil-works/pi-coding-agent";
import { withoutPreload } from "./child-pi.ts";
import { OutputCap } from "./output-cap.ts";
import { parseExecReply } from "./replies.ts";
import type { Sandbox } from "./sandbox.ts";

const MAX_TIMEOUT_MS = 2 ** 31 - 1;

/** Adds to `notes` what the model should be told, since a timeout or an abort has to be thrown. */
export async function exec(
  sandbox: Sandbox,
  command: string,
  { onData, signal, timeout, env }: Parameters<BashOperations["exec"]>[2],
  notes: string[],
): Promise<{ exitCode: number | null }> {
  checkTimeout(timeout);
  const output = new OutputCap(onData);
  const options = { signal, awaitCancel: true, onOutput: (data: Buffer) => output.push(data) };
  const answer = await sandbox
    .call("exec", { command, timeout, env: env && withoutPreload(env) }, options)
    .catch((error: unknown) => Promise.reject(signal?.aborted ? new Error("aborted") : error))
    .finally(() => notes.push(...output.finish()));
  const reply = parseExecReply(answer);
  notes.push(...sandbox.takeNotes(), ...reply.notes);
  if (reply.aborted || signal?.aborted) throw new Error("aborted");
  if (reply.timedOut && timeout !== undefined) throw new Error(`timeout:${timeout}`);
  if (reply.timedOut) notes.push("[vmtool: The command reached the configured timeout and was killed.]");
  return { exitCode: reply.exitCode };
}

function checkTimeout(seconds: number | undefined): void {
  if (seconds === undefined) return;
  if (!Number.isFinite(seconds) || seconds <= 0) throw new Error("Invalid timeout: must be a finite number of seconds");
  if (seconds * 1000 > MAX_TIMEOUT_MS) throw new Error(`Invalid timeout: maximum is ${MAX_TIMEOUT_MS / 1000} seconds`);
}
