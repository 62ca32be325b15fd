// Ties a sandbox to one session of Pi, and hands it on to the next session in the same workspace.

import type { ExtensionContext, SessionShutdownEvent } from "@earendil-works/pi-coding-agent";
import { pathsInEntry } from "./cited-paths.ts";
import { Sandbox } from "./sandbox.ts";
import { observerFor } from "./ui.ts";

// A switch of session calls the factory anew and may load this module anew; only globals outlive that.
const HANDED_ON = Symbol.for("vmtool.sandbox");
const globals = globalThis as { [HANDED_ON]?: Sandbox };

export class Session {
  #sandbox?: Sandbox;
  #entriesSeen = 0;
  #ended = false;

  /** Boots the VM in the background. */
  start(ctx: ExtensionContext): void {
    this.sandbox(ctx).boot();
  }

  /** The sandbox, which has been told of every host file that the conversation cites so far. */
  sandbox(ctx: ExtensionContext): Sandbox {
    if (this.#ended) throw new Error("vmtool: the session has ended");
    if (!this.#sandbox) {
      this.#sandbox = takeOver(ctx.cwd) ?? new Sandbox(ctx.cwd);
      this.#sandbox.observe(observerFor(ctx));
    }
    const entries = ctx.sessionManager.getEntries();
    this.#sandbox.expose(entries.slice(this.#entriesSeen).flatMap(pathsInEntry));
    this.#entriesSeen = entries.length;
    return this.#sandbox;
  }

  async end(reason: SessionShutdownEvent["reason"]): Promise<void> {
    this.#ended = true;
    this.#sandbox?.observe(undefined);
    // A reload takes a new VM, since vmtool reads its config only when it starts.
    if (reason === "quit" || reason === "reload") await this.#sandbox?.close();
    else globals[HANDED_ON] = this.#sandbox;
  }
}

function takeOver(workspace: string): Sandbox | undefined {
  const previous = globals[HANDED_ON];
  delete globals[HANDED_ON];
  if (previous?.workspace === workspace) return previous;
  void previous?.close();
  return undefined;
}
