// Manages the VM of one workspace. It starts `vmtool serve` when it is first needed, and again after it has ended.

import { serveCommand } from "./binary.ts";
import { type CallOptions, Connection, type ConnectionListener } from "./connection.ts";
import { VM_RESTARTED_NOTE } from "./notes.ts";
import { type Machine, parseInfo, type SessionInfo } from "./replies.ts";

/** The machine that runs the VM, or the reason why none does. */
export type VmState = Machine | "starting" | "down";

/** The user's answer about a network host: for how long it is allowed, or that it is refused. */
export type HostScope = "once" | "session" | "project" | "no" | "dismissed";

/** Shows a sandbox's events to the user. */
export interface SandboxObserver {
  /** Whether there is a user who can answer dialogs. */
  hasUser: boolean;
  /** Shows the VM's new state. */
  state(state: VmState): void;
  /** Shows a warning. */
  notice(message: string): void;
  /** Asks whether the VM may connect to `host`. */
  askHost(host: string): Promise<HostScope>;
  /** Announces a new server in the guest. */
  listening(port: number): void;
  /** Shows which files a call has changed. */
  receipt(message: string, isWarning: boolean): void;
}

/**
 * The VM of one workspace, which can outlive a session of Pi.
 *
 * The next session may run a newer version of this extension, if vmtool was upgraded in between. So the public members
 * of this class and of `SandboxObserver` must keep their names.
 */
export class Sandbox {
  readonly workspace: string;
  readonly #exposedPaths = new Set<string>();
  readonly #shownWarnings = new Set<string>();
  #connection?: Connection;
  #observer?: SandboxObserver;
  #state: VmState = "starting";
  #hasUnreportedRestart = false;
  #closed = false;
  #dialogQueue = Promise.resolve();
  /** The port of the server that the guest started most recently. */
  lastListening?: number;
  /** The time of the message that the next session is forked from, in milliseconds since the epoch. */
  forkedAt?: number;
  /** The digest of the held changes that the user was last asked about. */
  askedHeldDigest?: string;

  constructor(workspace: string) {
    this.workspace = workspace;
  }

  /** Sets or clears the observer. A new observer is told the VM's state at once. */
  observe(observer: SandboxObserver | undefined): void {
    this.#observer = observer;
    observer?.state(this.#state);
  }

  /** Starts the VM without waiting for it. A failure is only shown to the user, and the next call tries again. */
  boot(): void {
    this.info().catch((error: Error) => this.#observer?.notice(error.message));
  }

  /** Waits until the VM is up, and returns the session's description. Also updates the state and shows new warnings. */
  async info(): Promise<SessionInfo> {
    try {
      const info = parseInfo(await this.#connect().call("info", {}));
      this.#setState(info.machine);
      this.warnOnce(info.warnings);
      return info;
    } catch (error) {
      this.#setState("down");
      throw error;
    }
  }

  /**
   * Calls a method of `vmtool serve`, starting the process if necessary.
   *
   * The request is sent before the first `await`, so that writes and edits reach vmtool in the order of the calls.
   */
  async call(method: string, params: object, options: CallOptions = {}): Promise<unknown> {
    // This only updates the state in the footer. If it fails, the call below reports the error.
    if (this.#state === "down") this.info().catch(() => {});
    return this.#connect().call(method, params, options);
  }

  /** Shows those of `warnings` that this sandbox has not shown before. */
  warnOnce(warnings: string[]): void {
    for (const warning of warnings) {
      if (!this.#shownWarnings.has(warning)) this.#observer?.notice(`vmtool: ${warning}`);
      this.#shownWarnings.add(warning);
    }
  }

  /** Returns the notes that the model has not been given yet, and clears them. */
  takeNotes(): string[] {
    const notes = this.#hasUnreportedRestart ? [VM_RESTARTED_NOTE] : [];
    this.#hasUnreportedRestart = false;
    return notes;
  }

  /** Lets the guest read copies of these host files and folders. */
  expose(paths: string[]): void {
    const newPaths = paths.filter((path) => !this.#exposedPaths.has(path));
    for (const path of newPaths) this.#exposedPaths.add(path);
    this.#sendExposed(newPaths);
  }

  /** Shuts the VM down. Later calls fail. */
  async close(): Promise<void> {
    this.#closed = true;
    await this.#connection?.close();
  }

  /** Returns the current connection, or starts a new one. */
  #connect(): Connection {
    if (this.#closed) throw new Error("vmtool: the session has ended");
    if (this.#connection) return this.#connection;
    const listener: ConnectionListener = {
      notice: (message) => this.#observer?.notice(`vmtool: ${message}`),
      askHost: (host) => this.#queueHostDialog(host),
      listening: (port) => {
        this.lastListening = port;
        this.#observer?.listening(port);
      },
      receipt: (message, isWarning) => this.#observer?.receipt(message, isWarning),
      end: (cause) => this.#handleDisconnect(cause),
    };
    this.#connection = new Connection(serveCommand(this.workspace), listener, this.#observer?.hasUser ?? false);
    this.#setState("starting");
    this.#sendExposed([...this.#exposedPaths]);
    return this.#connection;
  }

  /**
   * Asks the user about `host` after all earlier dialogs have closed, because a new dialog would replace an open one.
   */
  #queueHostDialog(host: string): void {
    const connection = this.#connection;
    const ask = async (): Promise<void> => {
      // The question is obsolete if the connection that asked it has ended.
      if (connection !== this.#connection) return;
      const scope = (await this.#observer?.askHost(host)) ?? "dismissed";
      if (connection === this.#connection) await connection?.call("allowHost", { host, scope });
    };
    this.#dialogQueue = this.#dialogQueue.then(ask).catch((error: Error) => this.#observer?.notice(error.message));
  }

  #handleDisconnect(cause: string): void {
    this.#connection = undefined;
    const wasRunning = this.#state !== "starting" && this.#state !== "down";
    if (wasRunning) {
      this.#hasUnreportedRestart = true;
      this.#observer?.notice(`${cause}\nThe next call starts a new VM.`);
    }
    this.#setState("down");
  }

  #sendExposed(paths: string[]): void {
    // An error is ignored here, because the call that needs the file will fail and report it.
    if (paths.length > 0) this.#connection?.call("expose", { paths }).catch(() => {});
  }

  #setState(state: VmState): void {
    if (state !== this.#state) this.#observer?.state(state);
    this.#state = state;
  }
}
