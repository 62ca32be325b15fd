// The VM of one workspace: starts `vmtool serve` when it is needed, and again after it has ended.

import { serveCommand } from "./binary.ts";
import { type CallOptions, Connection, type Listener } from "./connection.ts";
import { type Info, type Machine, parseInfo } from "./replies.ts";

export type State = Machine | "starting" | "down";

export type Scope = "once" | "session" | "project" | "no" | "dismissed";

export interface Observer {
  /** Whether anyone can be asked. */
  hasUser: boolean;
  state(state: State): void;
  notice(message: string): void;
  askHost(host: string): Promise<Scope>;
  listening(port: number): void;
  receipt(message: string, isWarning: boolean): void;
}

const RESTART_NOTE =
  "[vmtool: A new VM was started. Background jobs and files outside the workspace are gone, unless on a kept disk, which may lack the last writes.]";

export class Sandbox {
  readonly workspace: string;
  readonly #exposed = new Set<string>();
  readonly #warned = new Set<string>();
  #connection?: Connection;
  #observer?: Observer;
  #state: State = "starting";
  #lostVm = false;
  #closed = false;
  #lastQuestion = Promise.resolve();
  /** The guest's latest new server. */
  lastListening?: number;
  /** The time of the message that the next session is forked from. */
  forkedAt?: number;

  constructor(workspace: string) {
    this.workspace = workspace;
  }

  observe(observer: Observer | undefined): void {
    this.#observer = observer;
    observer?.state(this.#state);
  }

  /** Starts the VM without waiting for it. A failure is only shown: the next call tries again. */
  boot(): void {
    this.info().catch((error: Error) => this.#observer?.notice(error.message));
  }

  /** Waits for the VM. */
  async info(): Promise<Info> {
    try {
      const info = parseInfo(await this.#connect().call("info", {}));
      this.#enter(info.machine);
      this.warnOnce(info.warnings);
      return info;
    } catch (error) {
      this.#enter("down");
      throw error;
    }
  }

  /** Sends the request before it first yields, so that writes and edits reach vmtool in the order of the calls. */
  async call(method: string, params: object, options: CallOptions): Promise<unknown> {
    // The call reports a failure itself; this only brings the footer up to date.
    if (this.#state === "down") this.info().catch(() => {});
    return this.#connect().call(method, params, options);
  }

  warnOnce(warnings: string[]): void {
    for (const warning of warnings) {
      if (!this.#warned.has(warning)) this.#observer?.notice(`vmtool: ${warning}`);
      this.#warned.add(warning);
    }
  }

  /** What the model has yet to be told, once. */
  takeNotes(): string[] {
    const notes = this.#lostVm ? [RESTART_NOTE] : [];
    this.#lostVm = false;
    return notes;
  }

  /** Lets the guest read copies of these host files and folders. */
  expose(paths: string[]): void {
    const fresh = paths.filter((path) => !this.#exposed.has(path));
    for (const path of fresh) this.#exposed.add(path);
    this.#sendExposed(fresh);
  }

  async close(): Promise<void> {
    this.#closed = true;
    await this.#connection?.close();
  }

  #connect(): Connection {
    if (this.#closed) throw new Error("vmtool: the session has ended");
    if (this.#connection) return this.#connection;
    const listener: Listener = {
      notice: (message) => this.#observer?.notice(`vmtool: ${message}`),
      askHost: (host) => this.#ask(host),
      listening: (port) => {
        this.lastListening = port;
        this.#observer?.listening(port);
      },
      receipt: (message, isWarning) => this.#observer?.receipt(message, isWarning),
      end: (cause) => this.#disconnected(cause),
    };
    this.#connection = new Connection(serveCommand(this.workspace), listener, this.#observer?.hasUser ?? false);
    this.#enter("starting");
    this.#sendExposed([...this.#exposed]);
    return this.#connection;
  }

  /** One at a time, as a new dialog would replace the one that is open. */
  #ask(host: string): void {
    const connection = this.#connection;
    const ask = async (): Promise<void> => {
      if (connection !== this.#connection) return;
      const scope = (await this.#observer?.askHost(host)) ?? "dismissed";
      if (connection === this.#connection) await connection?.call("allowHost", { host, scope });
    };
    this.#lastQuestion = this.#lastQuestion.then(ask).catch((error: Error) => this.#observer?.notice(error.message));
  }

  #disconnected(cause: string): void {
    this.#connection = undefined;
    if (this.#state !== "starting" && this.#state !== "down") {
      this.#lostVm = true;
      this.#observer?.notice(`${cause}\nThe next call starts a new VM.`);
    }
    this.#enter("down");
  }

  #sendExposed(paths: string[]): void {
    // If this fails, so does the call that needs the file, and that one is reported.
    if (paths.length > 0) this.#connection?.call("expose", { paths }).catch(() => {});
  }

  #enter(state: State): void {
    if (state !== this.#state) this.#observer?.state(state);
    this.#state = state;
  }
}
