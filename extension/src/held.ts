// Asks the user whether held changes may reach their machine. Nothing is ever accepted without their answer.

import type { ExtensionAPI, ExtensionContext } from "@earendil-works/pi-coding-agent";
import { chooseWithDiff } from "./diff-view.ts";
import { abbreviatedList, count } from "./lists.ts";
import { type HeldReview, parseHeldReview, parseSettlement } from "./review-replies.ts";
import type { Session } from "./session.ts";

/** The type of the hidden message that tells the model about the user's answer. */
const HELD_MESSAGE_TYPE = "vmtool-held";
const LATER = "Later";
const DROP = "Drop: put the VM's files back as mine are";
const ACCEPT = "Accept: change my files";

/** The question about held changes, for one session of Pi. */
export class HeldQuestion {
  readonly #pi: ExtensionAPI;
  readonly #session: Session;

  constructor(pi: ExtensionAPI, session: Session) {
    this.#pi = pi;
    this.#session = session;
  }

  /**
   * Asks about the held changes in the background, unless the user has already been asked about the same content.
   *
   * Call it when the agent's turn or the user's command is over. In between, a rebase may be half done.
   */
  offer(ctx: ExtensionContext): void {
    this.#offer(ctx).catch(() => {
      // The session has ended, or vmtool cannot list held changes. `/vmtool held` shows the cause.
    });
  }

  /** Implements `/vmtool held`, which asks whatever the user has answered before. */
  async ask(ctx: ExtensionContext): Promise<void> {
    if (!ctx.hasUI) throw new Error("There is nobody to ask. Review the held changes with: vmtool held diff");
    const review = await this.review(ctx);
    if (review.count === 0) ctx.ui.notify("There are no held changes.", "info");
    else await this.#settle(review, ctx);
  }

  /** Fetches the held changes, and shows their number in the footer. */
  async review(ctx: ExtensionContext): Promise<HeldReview> {
    const review = parseHeldReview(await this.#session.sandbox(ctx).call("unstable/reviewHeld", {}));
    this.#session.footer(ctx).update({ heldCount: review.count });
    if (review.count === 0) this.#session.sandbox(ctx).askedHeldDigest = undefined;
    return review;
  }

  async #offer(ctx: ExtensionContext): Promise<void> {
    const { state, fork } = this.#session.footer(ctx).facts;
    // A request would start a vmtool that has just failed again.
    if (!ctx.hasUI || state === "down") return;
    const review = await this.review(ctx);
    // The workspace's held changes do not come from a fork's commands.
    const isNew = fork === undefined && review.digest !== this.#session.sandbox(ctx).askedHeldDigest;
    if (review.count === 0 || !isNew || !ctx.isIdle()) return;
    await this.#settle(review, ctx).catch((error: Error) => ctx.ui.notify(error.message, "error"));
  }

  async #settle({ count: total, files, remarks, diff, digest }: HeldReview, ctx: ExtensionContext): Promise<void> {
    const sandbox = this.#session.sandbox(ctx);
    sandbox.askedHeldDigest = digest;
    const question = `Accept ${count(total, "held change")}? Your machine may run what is in these files.`;
    const listed = [question, abbreviatedList(files, total), ...remarks].join("\n");
    const tooLong = "The diff is too long to show here. To accept, use `vmtool held diff` and `vmtool held accept`.";
    // "Later" comes first, because the dialog may catch an Enter that was not meant for it.
    const choice = await (diff === undefined
      ? ctx.ui.select(`${listed}\n${tooLong}`, [LATER, DROP])
      : chooseWithDiff(ctx.ui, listed, diff, [LATER, DROP, ACCEPT]));
    if (choice !== DROP && (choice !== ACCEPT || diff === undefined)) {
      ctx.ui.notify("Your files stay as they are for now. To decide: /vmtool held", "info");
      return;
    }
    try {
      const reply = await sandbox.call("unstable/settleHeld", { digest, accept: choice === ACCEPT });
      const { message, note } = parseSettlement(reply);
      this.#pi.sendMessage({ customType: HELD_MESSAGE_TYPE, content: note, display: false });
      ctx.ui.notify(message, "info");
    } finally {
      await this.review(ctx);
    }
  }
}
