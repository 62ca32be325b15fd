// The extension's entry point. It makes Pi run its seven tools and `!` commands in vmtool's VM.
//
// If an extension throws while it is being reloaded, Pi silently falls back to its own tools, which run on the host. So
// loading only registers handlers, and anything that can fail is left until a call.

import type { ExtensionAPI, ExtensionContext } from "@earendil-works/pi-coding-agent";
import { sandboxChildren } from "./child-pi.ts";
import { skillAndDocPaths } from "./cited-paths.ts";
import { COMMAND_NAME, registerCommand } from "./command.ts";
import { registerFileTools } from "./file-tools.ts";
import { HeldQuestion } from "./held.ts";
import { hostWarnings } from "./host-warnings.ts";
import { blockAllCalls, isPiTooOld } from "./pi-version.ts";
import { describeGuest, describeSandbox } from "./prompt.ts";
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
  const held = new HeldQuestion(pi, session);
  if (isFirstCopy(pi)) {
    register(pi, session, held);
    pi.on("session_start", (_event, ctx) => startSession(pi, session, held, ctx));
    return;
  }
  // Pi exits if two extensions register the same tool, so a later copy registers nothing yet. It takes over when the
  // session starts if the project's settings have removed the first copy.
  pi.on("session_start", (_event, ctx) => {
    const commands = pi.getCommands();
    const isOtherCopyActive = commands.some(({ name, source }) => name === COMMAND_NAME && source === "extension");
    if (isOtherCopyActive) return;
    register(pi, session, held);
    startSession(pi, session, held, ctx);
  });
}

/** Boots the VM in the background, and shows the start-up warnings. */
function startSession(pi: ExtensionAPI, session: Session, held: HeldQuestion, ctx: ExtensionContext): void {
  session.start(ctx);
  session.sandbox(ctx).warnOnce([...hostWarnings(pi), ...changedOptionsWarnings(ctx)]);
  if (!ctx.hasUI) return;
  completeFooter(session, held, ctx).catch(() => {
    // If vmtool has failed, the boot reports why. An older one has no forks and holds nothing.
  });
}

/** Adds the fork's name and the number of held changes to the footer. */
async function completeFooter(session: Session, held: HeldQuestion, ctx: ExtensionContext): Promise<void> {
  const showFork = async (): Promise<void> => {
    const { fork } = await describeGuest(session.sandbox(ctx));
    session.footer(ctx).update({ fork });
  };
  await Promise.all([showFork(), held.review(ctx)]);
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
function register(pi: ExtensionAPI, session: Session, held: HeldQuestion): void {
  registerFileTools(pi, session);
  // The order matters: Pi calls no further handler for a `!` command once the shell's handler has returned a result.
  registerResumeHandlers(pi);
  registerShell(pi, session, held);
  registerCommand(pi, session, held);
  registerUndoOffers(pi, session);
  pi.on("before_agent_start", async (event, ctx) => {
    const prompt = event.messageType === "user" ? event.prompt : "";
    session.sandbox(ctx).expose(skillAndDocPaths(event.systemPromptOptions.skills, prompt));
    // This is checked again because other extensions can register tools at any time.
    session.sandbox(ctx).warnOnce(hostWarnings(pi));
    const guest = await describeGuest(session.sandbox(ctx));
    describeSandbox(guest, event.systemPromptOptions);
    // vmtool may have failed when the session started.
    if (guest.fork !== undefined) session.footer(ctx).update({ fork: guest.fork });
  });
  pi.on("agent_settled", (_event, ctx) => held.offer(ctx));
  pi.on("session_shutdown", ({ reason }) => session.end(reason));
}
