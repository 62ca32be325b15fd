// Tells the model about the VM, in the system prompt.

import type { BeforeAgentStartEvent } from "@earendil-works/pi-coding-agent";
import type { Sandbox } from "./sandbox.ts";
import { asBoolean, asDisplayText, asRecord } from "./validate.ts";

/** The reply to `unstable/describeGuest`. */
interface GuestDescription {
  /** The guest path of the workspace at which commands start. */
  workdir: string;
  canBeRoot: boolean;
  /** The name of the fork that the session works in. */
  fork?: string;
}

/** Adds a section on the VM to the system prompt, and gives the guest's path as the working directory. */
export function describeSandbox(
  { workdir, canBeRoot, fork }: GuestDescription,
  options: BeforeAgentStartEvent["systemPromptOptions"],
): void {
  const destination =
    fork === undefined
      ? "are written through to the user's files"
      : `go to a fork of it named ${fork}, which the user reviews and merges into their files`;
  options.cwd = workdir;
  options.sections.sandbox = [
    "Your tools run in a Linux VM (vmtool), not on the user's machine.",
    `The project is at ${workdir}, and changes there ${destination}.`,
    "The VM has the user's compilers and runtimes, or an image of their choosing, but not their other files or credentials.",
    `You may install what you need, ${canBeRoot ? "with sudo if it needs root" : "but without root"}; that changes only the VM.`,
    `Anything you write outside ${workdir} is lost when the VM ends, unless the user keeps its disk.`,
    "The VM reaches only the hosts that the user allows, and tokens in its environment may be placeholders that work in request headers.",
    "Secrets such as .env files are unreadable, and files that the user's machine would run, such as git hooks, are read-only or wait for their review; a [vmtool ...] note says when you meet such a rule, which only the user can lift.",
  ].join(" ");
}

/** Asks vmtool about the guest, without waiting for the VM. It never fails. */
export async function describeGuest(sandbox: Sandbox): Promise<GuestDescription> {
  try {
    const reply = asRecord(await sandbox.call("unstable/describeGuest", {}));
    const fork = reply.fork === undefined ? undefined : asDisplayText(reply.fork);
    return { workdir: asDisplayText(reply.workdir), canBeRoot: asBoolean(reply.canBeRoot), fork };
  } catch {
    // An older vmtool has no such method. If vmtool has failed, the first tool call reports why.
    return { workdir: "/workspace", canBeRoot: false };
  }
}
