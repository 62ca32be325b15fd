// The extension's entry point. It makes Pi run its seven tools and `!` commands in vmtool's VM.
//
// If an extension throws while it is being reloaded, Pi silently falls back to its own tools, which run on the host. So
// loading only registers handlers, and anything that can fail is left until a call.

import type { ExtensionAPI, ExtensionContext } from "@earendil-works/pi-coding-agent";
import { sandboxChildren } from "./child-pi.ts";
import { skillAndDocPaths } from "./cited-paths.ts";
import { COMMAND_NAME, registerCommand } from "./command.ts";
import { registerFileTools } from "./file-tools.ts";
import { hostWarnings } from "./host-warnings.ts";
import { blockAllCalls, isPiTooOld } from "./pi-version.ts";
import { describeSandbox } from "./prompt.ts";
import { changedOptionsWarnings, registerResumeHandlers } from "./resume.ts";
import { Session } from "./session.ts";
import { registerShell } from "./shell.ts";
import { registerUndoOffers } from "./undo.ts";

/** The event by which loaded copies of this extension detect each other. It must be the same in every version. */
const DETECT_COPY_EVENT = "vmtool:roll-call";

/** Pi calls this each time it loads the extension, which it does for every session. */
export default function vmtool(pi: ExtensionAPI): void {
  sandboxChildren();
  if (isPiTooOld(pi)) {
    blockAllCalls(pi);
    return;
  }
  const session = new Session();
  if (isFirstCopy(pi)) {
    register(pi, session);
    pi.on("session_start", (_event, ctx) => startSession(pi, session, ctx));
    return;
  }
  // Pi exits if two extensions register the same tool, so a later copy registers nothing yet. It takes over when the
  // session starts if the project's settings have removed the first copy.
  pi.on("session_start", (_event, ctx) => {
    const commands = pi.getCommands();
    const isOtherCopyActive = commands.some(({ name, source }) => name === COMMAND_NAME && source === "extension");
    if (isOtherCopyActive) return;
    register(pi, session);
    startSession(pi, session, ctx);
  });
}

/** Boots the VM in the background, and shows the start-up warnings. */
function startSession(pi: ExtensionAPI, session: Session, ctx: ExtensionContext): void {
  session.start(ctx);
  session.sandbox(ctx).warnOnce([...hostWarnings(pi), ...changedOptionsWarnings(ctx)]);
}

/** Whether no other copy of this extension has been loaded yet. Also makes this copy known to later ones. */
function isFirstCopy(pi: ExtensionAPI): boolean {
  let isFirst = true;
  // The event's payload is a callback, which every earlier copy calls at once.
  pi.events.emit(DETECT_COPY_EVENT, () => {
    isFirst = false;
  });
  pi.events.on(DETECT_COPY_EVENT, (reportCopy) => (reportCopy as () => void)());
  return isFirst;
}

/** Registers the tools, the `/vmtool` command and the event handlers. */
function register(pi: ExtensionAPI, session: Session): void {
  registerFileTools(pi, session);
  // The order matters: Pi calls no further handler for a `!` command once the shell's handler has returned a result.
  registerResumeHandlers(pi);
  registerShell(pi, session);
  registerCommand(pi, session);
  registerUndoOffers(pi, session);
  pi.on("before_agent_start", async (event, ctx) => {
    const prompt = event.messageType === "user" ? event.prompt : "";
    session.sandbox(ctx).expose(skillAndDocPaths(event.systemPromptOptions.skills, prompt));
    // This is checked again because other extensions can register tools at any time.
    session.sandbox(ctx).warnOnce(hostWarnings(pi));
    await describeSandbox(session.sandbox(ctx), event.systemPromptOptions);
  });
  pi.on("session_shutdown", ({ reason }) => session.end(reason));
}
