// Tells the model about the VM, in the system prompt.

import type { BeforeAgentStartEvent } from "@earendil-works/pi-coding-agent";

const SANDBOX_SECTION = [
  "Your tools run in a Linux VM (vmtool), not on the user's machine.",
  "The project is at /workspace, and changes there are written through to the user's files.",
  "The VM has the user's compilers and runtimes, or an image of their choosing, but not their other files or credentials.",
  "Anything you write outside /workspace is lost when the VM ends, unless the user keeps its disk.",
  "The VM reaches only the hosts that the user allows, and tokens in its environment may be placeholders that work in request headers.",
  "Secrets such as .env files are unreadable, and files that the user's machine would run, such as git hooks, are read-only; a [vmtool ...] note says when you meet such a rule, which only the user can lift.",
].join(" ");

/** Adds a section on the VM to the system prompt, and gives the guest's path as the working directory. */
export function describeSandbox(options: BeforeAgentStartEvent["systemPromptOptions"]): void {
  options.cwd = "/workspace";
  options.sections.sandbox = SANDBOX_SECTION;
}
