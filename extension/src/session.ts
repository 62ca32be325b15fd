// Ties a sandbox to one session of Pi, and passes it to the next session in the same workspace.

import type { ExtensionContext, SessionShutdownEvent } from "@earendil-works/pi-coding-agent";
import { pathsInEntry } from "./cited-paths.ts";
import { Footer } from "./footer.ts";
import { createObserver } from "./observer.ts";
import { Sandbox } from "./sandbox.ts";

// When Pi switches sessions, it calls the extension's entry point again and may reload this module. Only a global
// variable survives that.
const PREVIOUS_SANDBOX = Symbol.for("vmtool.sandbox");
const globals = globalThis as { [PREVIOUS_SANDBOX]?: Sandbox };

/** The extension's state for one session of Pi. */
export class Session {
  #sandbox?: Sandbox;
  #footer?: Footer;
  /** How many of the session's entries have been searched for host paths. */
  #entriesSeen = 0;
  #ended = false;

  /** Boots the VM in the background. */
  start(ctx: ExtensionContext): void {
    this.sandbox(ctx).boot();
  }

  /** Returns the sandbox, after exposing to it every host file that the conversation has cited so far. */
  sandbox(ctx: ExtensionContext): Sandbox {
    if (this.#ended) throw new Error("vmtool: the session has ended");
    if (!this.#sandbox) {
      this.#sandbox = takePreviousSandbox(ctx.cwd) ?? new Sandbox(ctx.cwd);
      this.#sandbox.observe(createObserver(ctx, this.footer(ctx)));
    }
    const entries = ctx.sessionManager.getEntries();
    this.#sandbox.expose(entries.slice(this.#entriesSeen).flatMap(pathsInEntry));
    this.#entriesSeen = entries.length;
    return this.#sandbox;
  }

  footer({ ui }: ExtensionContext): Footer {
    if (this.#ended) throw new Error("vmtool: the session has ended");
    this.#footer ??= new Footer(ui);
    return this.#footer;
  }

  /** Shuts the VM down if Pi is quitting or reloading, and otherwise leaves it for the next session. */
  async end(reason: SessionShutdownEvent["reason"]): Promise<void> {
    this.#ended = true;
    this.#sandbox?.observe(undefined);
    // A reload needs a new VM, because vmtool reads its config only when it starts.
    if (reason === "quit" || reason === "reload") await this.#sandbox?.close();
    else globals[PREVIOUS_SANDBOX] = this.#sandbox;
  }
}

/** Returns the previous session's sandbox if it has the same workspace. A sandbox for another workspace is closed. */
function takePreviousSandbox(workspace: string): Sandbox | undefined {
  const previous = globals[PREVIOUS_SANDBOX];
  delete globals[PREVIOUS_SANDBOX];
  if (previous?.workspace === workspace) return previous;
  void previous?.close();
  return undefined;
}
