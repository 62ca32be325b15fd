// Undoes changes to files, on `/vmtool undo` or when the user goes back in the conversation.

import type { ExtensionAPI, ExtensionContext } from "@earendil-works/pi-coding-agent";
import { abbreviatedList } from "./lists.ts";
import { parseUndoReply, type UndoReply } from "./replies.ts";
import type { Sandbox } from "./sandbox.ts";
import type { Session } from "./session.ts";

/** The type of the hidden message that tells the model about an undo. */
const UNDO_MESSAGE_TYPE = "vmtool-undo";

/** How far back an undo goes. With neither field, it covers this session's latest call. */
interface UndoTarget {
  /** The earliest call to undo. */
  to?: string;
  /** The time to go back to, in milliseconds since the epoch. */
  since?: number;
}

/**
 * Offers an undo whenever the user moves to an earlier message with `/tree` or `/fork`.
 *
 * The message's time is noted before the move. The offer comes after it, because another extension may cancel the move.
 */
export function registerUndoOffers(pi: ExtensionAPI, session: Session): void {
  const offerUndo = async (since: number | undefined, ctx: ExtensionContext): Promise<void> => {
    if (since === undefined || !ctx.hasUI) return;
    const sandbox = session.sandbox(ctx);
    try {
      await undo(pi, sandbox, { since }, ctx);
    } catch (error) {
      ctx.ui.notify(`The files stay as they are: ${(error as Error).message}`, "warning");
    }
  };

  let treeTargetTime: number | undefined;
  pi.on("session_before_tree", ({ preparation }, ctx) => {
    treeTargetTime = entryTime(preparation.targetId, ctx);
  });
  pi.on("session_tree", (_event, ctx) => offerUndo(treeTargetTime, ctx));

  // A fork starts a new session, so the time is stored in the sandbox, which that session takes over.
  pi.on("session_before_fork", ({ entryId, position }, ctx) => {
    const isClone = position === "at" && entryId === ctx.sessionManager.getLeafId();
    session.sandbox(ctx).forkedAt = isClone ? undefined : entryTime(entryId, ctx);
  });
  pi.on("session_start", async ({ reason }, ctx) => {
    if (reason !== "fork") return;
    const sandbox = session.sandbox(ctx);
    const since = sandbox.forkedAt;
    sandbox.forkedAt = undefined;
    await offerUndo(since, ctx);
  });
}

/** Returns the time of an entry of Pi's session, in milliseconds since the epoch. */
function entryTime(entryId: string, { sessionManager }: ExtensionContext): number | undefined {
  return Date.parse(sessionManager.getEntry(entryId)?.timestamp ?? "") || undefined;
}

/** Previews an undo, asks the user to confirm it, carries it out, and tells the model. */
export async function undo(
  pi: ExtensionAPI,
  sandbox: Sandbox,
  target: UndoTarget,
  { ui }: ExtensionContext,
): Promise<void> {
  const isOffer = target.since !== undefined;
  // Without `agreed`, the request changes nothing.
  const preview = parseUndoReply(await sandbox.call("unstable/undo", target));
  if (preview.calls.length === 0) {
    if (!isOffer) ui.notify("There is nothing to undo.", "info");
    return;
  }
  const title = isOffer ? "Put the files back as they were then?" : "Undo these changes?";
  if (!(await ui.confirm(title, describePreview(preview)))) return;

  const hasConflicts = preview.obstacleCount > 0;
  if (hasConflicts) {
    const warning = `${listConflicts(preview)}\n\nGoing ahead overwrites those changes. It can itself be undone.`;
    if (!(await ui.confirm("There are conflicts. Undo anyway?", warning))) return;
  }

  const request = { ...target, agreed: preview.calls, force: hasConflicts };
  const result = parseUndoReply(await sandbox.call("unstable/undo", request));
  if (!result.done) throw new Error(`Nothing was undone:\n${listConflicts(result)}`);
  pi.sendMessage({ customType: UNDO_MESSAGE_TYPE, content: result.note, display: false });
  ui.notify(`Undone: ${result.summary}. To take this back: /vmtool undo ${result.done}`, "info");
}

/** Returns the text of the dialog that asks the user to confirm an undo. */
function describePreview({ calls, summary, foreignCallCount }: UndoReply): string {
  const paragraphs = [abbreviatedList(calls)];
  if (foreignCallCount > 0) {
    const foreignCalls =
      foreignCallCount === 1 ? "1 later call of another session" : `${foreignCallCount} later calls of other sessions`;
    paragraphs.push(`This also takes back ${foreignCalls} in this workspace.`);
  }
  paragraphs.push(`That undoes: ${summary}`);
  return paragraphs.join("\n\n");
}

function listConflicts({ obstacles, obstacleCount }: UndoReply): string {
  return abbreviatedList(obstacles, obstacleCount);
}
