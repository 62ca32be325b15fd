// Implements `/vmtool fork`, with which the user reviews the session's fork and merges it into their files.

import type { ExtensionCommandContext } from "@earendil-works/pi-coding-agent";
import { chooseWithDiff } from "./diff-view.ts";
import type { HeldQuestion } from "./held.ts";
import { abbreviatedList } from "./lists.ts";
import { type ForkReview, parseForkReview, parseMergeReply, parseReviewedDiff } from "./review-replies.ts";
import type { Sandbox } from "./sandbox.ts";

type Ui = ExtensionCommandContext["ui"];

const FILE_BY_FILE = "Review file by file";
const MERGE_ALL = "Merge all";
const MERGE_OTHERS = "Merge all but the conflicts";
const CANCEL = "Cancel";
const SKIP = "Skip";
const TAKE = "Take";
const SKIP_REST = "Finish: skip this and the remaining files";

/** The parameters of `unstable/mergeFork`. */
interface MergeRequest {
  /** The files and folders to merge. Without it, everything is merged. */
  paths?: string[];
  branches?: boolean;
  /** The digests of what the user has decided on: of single paths, or of the whole fork. */
  seen: { path?: string; digest: string }[];
}

/** Lets the user choose among the fork's changes, and then merges those in one call. */
export async function reviewFork(sandbox: Sandbox, held: HeldQuestion, ctx: ExtensionCommandContext): Promise<void> {
  const { ui } = ctx;
  if (!ctx.hasUI) throw new Error("There is nobody to ask. Merge the fork with: vmtool fork merge NAME");
  const review = parseForkReview(await sandbox.call("unstable/reviewFork", {}));
  if (review.choices.length === 0 && review.branches.length === 0) {
    const message = [`The fork ${review.name} has nothing that can be merged.`, ...review.remarks].join("\n");
    ui.notify(message, review.hasConflicts ? "warning" : "info");
    return;
  }
  const request = await choose(sandbox, review, ui);
  if (!request) {
    ui.notify("Nothing was merged.", "info");
    return;
  }
  const { message, hasHeld } = parseMergeReply(await sandbox.call("unstable/mergeFork", request));
  // A plain notice would be replaced by the answer to the next question.
  ui.notify(message, hasHeld ? "warning" : "info");
  if (hasHeld) await held.ask(ctx);
}

/** Shows an overview, and returns what the user wants to merge, if anything. */
async function choose(sandbox: Sandbox, review: ForkReview, ui: Ui): Promise<MergeRequest | undefined> {
  const { name, choices, branches, remarks, hasConflicts, digest } = review;
  const lists = [choices.map(({ label }) => label), branches.map((branch) => `branch ${branch}`)];
  const overview = [`Merge the fork ${name} into your files?`, ...lists.map((list) => abbreviatedList(list)), ...remarks];
  const options = [FILE_BY_FILE, hasConflicts ? MERGE_OTHERS : MERGE_ALL, CANCEL];
  switch (await ui.select(overview.filter(Boolean).join("\n"), options)) {
    case FILE_BY_FILE:
      return chooseFiles(sandbox, review, ui);
    case MERGE_ALL:
      return { seen: [{ digest }] };
    case MERGE_OTHERS:
      return { paths: choices.map(({ path }) => path), branches: true, seen: [{ digest }] };
    default:
      return undefined;
  }
}

/** Asks about each file with its diff, and then about the branches. Dismissing any dialog cancels the whole merge. */
async function chooseFiles(sandbox: Sandbox, review: ForkReview, ui: Ui): Promise<MergeRequest | undefined> {
  const { name, choices } = review;
  const taken: { path: string; digest: string }[] = [];
  for (const [index, { path, label }] of choices.entries()) {
    const { diff, digest } = parseReviewedDiff(await sandbox.call("unstable/diffFork", { path }));
    const question = `${index + 1} of ${choices.length}: ${label}`;
    const options = [SKIP, TAKE, SKIP_REST];
    const answer = await (diff === undefined
      ? ui.select(`${question}\nThe diff is too long to show here. \`vmtool fork diff ${name}\` prints it.`, options)
      : chooseWithDiff(ui, question, diff, options));
    if (answer === undefined) return undefined;
    if (answer === SKIP_REST) break;
    if (answer === TAKE) taken.push({ path, digest });
  }
  let branches = false;
  if (review.branches.length > 0) {
    const question = `Bring the fork's commits? Your own branches stay as they are.\n${abbreviatedList(review.branches)}`;
    const answer = await ui.select(question, [SKIP, TAKE]);
    if (answer === undefined) return undefined;
    branches = answer === TAKE;
  }
  return taken.length > 0 || branches ? { paths: taken.map(({ path }) => path), branches, seen: taken } : undefined;
}
