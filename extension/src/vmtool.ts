// Runs Pi's seven tools and `!` commands in vmtool's VM.
//
// When a factory throws on a reload, Pi silently goes back to its own tools, on the host. So loading only registers
// things, and whatever can go wrong goes wrong in a call.

import type { ExtensionAPI, ExtensionContext } from "@earendil-works/pi-coding-agent";
import { sandboxChildren } from "./child-pi.ts";
import { skillAndDocPaths } from "./cited-paths.ts";
import { registerFileTools } from "./file-tools.ts";
import { registerRewinding } from "./history.ts";
import { hostWarnings } from "./host-side.ts";
import { blockAllCalls, isTooOld } from "./pi-version.ts";
import { describeSandbox } from "./prompt.ts";
import { otherOptionsWarning, registerResuming } from "./resume.ts";
import { Session } from "./session.ts";
import { registerShell } from "./shell.ts";
import { COMMAND, registerCommand } from "./ui.ts";

const ROLL_CALL = "vmtool:roll-call";

export default function vmtool(pi: ExtensionAPI): void {
  sandboxChildren();
  if (isTooOld(pi)) return blockAllCalls(pi);
  const session = new Session();
  if (isFirstCopy(pi)) {
    register(pi, session);
    pi.on("session_start", (_event, ctx) => start(pi, session, ctx));
    return;
  }
  // Pi exits if two extensions register one tool, so a later copy stands by. It is needed after all if a project's
  // settings then drop the first.
  pi.on("session_start", (_event, ctx) => {
    if (pi.getCommands().some(({ name, source }) => name === COMMAND && source === "extension")) return;
    register(pi, session);
    start(pi, session, ctx);
  });
}

function start(pi: ExtensionAPI, session: Session, ctx: ExtensionContext): void {
  session.start(ctx);
  session.sandbox(ctx).warnOnce([...hostWarnings(pi), ...otherOptionsWarning(ctx)]);
}

function isFirstCopy(pi: ExtensionAPI): boolean {
  let first = true;
  pi.events.emit(ROLL_CALL, () => (first = false));
  pi.events.on(ROLL_CALL, (answer) => (answer as () => void)());
  return first;
}

function register(pi: ExtensionAPI, session: Session): void {
  registerFileTools(pi, session);
  // Pi calls no further handler of a `!` command once the shell's has answered.
  registerResuming(pi);
  registerShell(pi, session);
  registerCommand(pi, session);
  registerRewinding(pi, session);
  pi.on("before_agent_start", (event, ctx) => {
    describeSandbox(event.systemPromptOptions);
    const prompt = event.messageType === "user" ? event.prompt : "";
    session.sandbox(ctx).expose(skillAndDocPaths(event.systemPromptOptions.skills, prompt));
    // Tools can be registered at any time.
    session.sandbox(ctx).warnOnce(hostWarnings(pi));
  });
  pi.on("session_shutdown", ({ reason }) => session.end(reason));
}
