// Undo and diff: on the user's command, and when they go back in the conversation.

import type { ExtensionAPI, ExtensionContext } from "@earendil-works/pi-coding-agent";
import { oneLine, parseDiff, parseUndoing } from "./replies.ts";
import type { Sandbox } from "./sandbox.ts";
import type { Session } from "./session.ts";

/** More would not fit in a dialog. */
const MAX_LISTED = 8;
const MAX_DIFF_LINES = 200;
const NOTE_ENTRY = "vmtool-undo";

type Moment = { to?: string; since?: number };

export function registerRewinding(pi: ExtensionAPI, session: Session): void {
  const offer = async (since: number | undefined, ctx: ExtensionContext): Promise<void> => {
    if (since === undefined || !ctx.hasUI) return;
    await undo(pi, session.sandbox(ctx), { since }, ctx).catch((error: Error) => {
      ctx.ui.notify(`The files stay as they are: ${error.message}`, "warning");
    });
  };
  // Each is offered only once the move has happened, as another extension may cancel it.
  let destination: number | undefined;
  pi.on("session_before_tree", ({ preparation }, ctx) => void (destination = timeOf(preparation.targetId, ctx)));
  pi.on("session_tree", (_event, ctx) => offer(destination, ctx));
  pi.on("session_before_fork", ({ entryId, position }, ctx) => {
    const isClone = position === "at" && entryId === ctx.sessionManager.getLeafId();
    session.sandbox(ctx).forkedAt = isClone ? undefined : timeOf(entryId, ctx);
  });
  pi.on("session_start", async ({ reason }, ctx) => {
    if (reason !== "fork") return;
    const sandbox = session.sandbox(ctx);
    const since = sandbox.forkedAt;
    sandbox.forkedAt = undefined;
    await offer(since, ctx);
  });
}

function timeOf(entryId: string, { sessionManager }: ExtensionContext): number | undefined {
  return Date.parse(sessionManager.getEntry(entryId)?.timestamp ?? "") || undefined;
}

export async function undo(pi: ExtensionAPI, sandbox: Sandbox, moment: Moment, { ui }: ExtensionContext): Promise<void> {
  const isOffer = moment.since !== undefined;
  const { calls, summary, obstacles, obstacleCount, foreignCallCount } = parseUndoing(await sandbox.call("unstable/undo", moment, {}));
  if (calls.length === 0) return isOffer ? undefined : ui.notify("There is nothing to undo.", "info");
  const title = isOffer ? "Put the files back as they were then?" : "Undo these changes?";
  const foreign = foreignCallCount === 1 ? "1 later call of another session" : `${foreignCallCount} later calls of other sessions`;
  const caution = foreignCallCount > 0 ? `\n\nThis also takes back ${foreign} in this workspace.` : "";
  if (!(await ui.confirm(title, `${listed(calls, calls.length)}${caution}\n\nThat undoes: ${summary}`))) return;
  const force = obstacleCount > 0;
  const warning = `${listed(obstacles, obstacleCount)}\n\nGoing ahead overwrites those changes. It can itself be undone.`;
  if (force && !(await ui.confirm("There are conflicts. Undo anyway?", warning))) return;
  const result = parseUndoing(await sandbox.call("unstable/undo", { ...moment, agreed: calls, force }, {}));
  if (!result.done) throw new Error(`Nothing was undone:\n${listed(result.obstacles, result.obstacleCount)}`);
  pi.sendMessage({ customType: NOTE_ENTRY, content: result.note, display: false });
  ui.notify(`Undone: ${result.summary}. To take this back: /vmtool undo ${result.done}`, "info");
}

function listed(lines: string[], count: number): string {
  const more = count > MAX_LISTED ? [`and ${count - MAX_LISTED} more`] : [];
  return [...lines.slice(0, MAX_LISTED), ...more].join("\n");
}

export async function showDiff(sandbox: Sandbox, given: string, { ui }: ExtensionContext): Promise<void> {
  const { call, text, remarks } = parseDiff(await sandbox.call("unstable/diff", { call: given || undefined }, {}));
  const lines = text.split("\n").slice(0, -1);
  const coloured = lines.slice(0, MAX_DIFF_LINES).map((line) => {
    const colour = line.startsWith("+") ? "toolDiffAdded" : line.startsWith("-") ? "toolDiffRemoved" : "toolDiffContext";
    return ui.theme.fg(colour, line.split("\t").map(oneLine).join("   "));
  });
  const rest = lines.length > MAX_DIFF_LINES ? [`For the rest, run on your machine: vmtool diff ${call}`] : [];
  ui.notify([...coloured, ...rest, ...remarks].join("\n"), "info");
}
