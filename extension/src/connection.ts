// Starts one `vmtool serve` process, and speaks JSON-RPC with it over its stdin and stdout.

import { type ChildProcessWithoutNullStreams, spawn } from "node:child_process";
import { writeSync } from "node:fs";
import type { Socket } from "node:net";
import type { ServeCommand } from "./binary.ts";
import { MessageDecoder, encodeMessage } from "./framing.ts";
import { asDisplayText, asNumber, asRecord, asString } from "./validate.ts";

const PROTOCOL_VERSION = 1;
/** How much of the end of the process's stderr is kept, to explain its exit. */
const STDERR_TAIL_LENGTH = 4096;
/** How long to wait for the rest of its stderr after the process has exited. Its children may keep the pipe open. */
const PIPE_CLOSE_TIMEOUT_MS = 500;
/** How long vmtool may take to exit after SIGTERM, mostly to flush a kept disk. It must equal `shutdown::DEADLINE`. */
const SHUTDOWN_DEADLINE_MS = 40_000;
/** How long an aborted call with `awaitCancel` waits for its reply. */
const CANCEL_TIMEOUT_MS = 10_000;

/** Controls how one call is aborted, and where its output goes. */
export interface CallOptions {
  signal?: AbortSignal;
  /** Whether an aborted call waits until vmtool has stopped it. Set this for a call that can change files. */
  awaitCancel?: boolean;
  /** Receives each chunk of a command's output. */
  onOutput?(data: Buffer): void;
}

/** Receives the notifications of `vmtool serve`, and the end of the connection. */
export interface ConnectionListener {
  /** vmtool has a message for the user. */
  notice(message: string): void;
  /** A network connection to `host` is waiting for the user's decision. */
  askHost(host: string): void;
  /** A new server in the guest listens on `port`. */
  listening(port: number): void;
  /** A call has changed files, which `message` summarises. */
  receipt(message: string, isWarning: boolean): void;
  /** The connection has ended. This is called only once. */
  end(cause: string): void;
}

/** A call that has been sent and not yet answered. */
interface PendingCall extends Pick<CallOptions, "onOutput"> {
  resolve(result: unknown): void;
  reject(error: Error): void;
}

/** A `vmtool serve` process. When it ends or breaks the protocol, all pending calls fail with the cause. */
export class Connection {
  readonly #child: ChildProcessWithoutNullStreams;
  readonly #listener: ConnectionListener;
  readonly #pending = new Map<unknown, PendingCall>();
  /** Resolves once the process has exited. */
  readonly #exit = Promise.withResolvers<void>();
  #lastId = 0;
  #stderrTail = "";
  #ended = false;

  /** Starts the process. `interactive` tells it whether there is a user who can answer questions. */
  constructor({ program, args, env }: ServeCommand, listener: ConnectionListener, interactive: boolean) {
    this.#listener = listener;
    // The process is detached, so that Ctrl+C in Pi's terminal does not reach it. It exits when its stdin closes, which
    // also happens if Pi is killed.
    const child = spawn(program, args, { detached: true, env });
    this.#child = child;
    child.on("error", (error) => this.#end(`cannot run ${program}: ${error.message}`));
    child.on("exit", () => setTimeout(() => this.#handleExit(), PIPE_CLOSE_TIMEOUT_MS).unref());
    child.on("close", () => this.#handleExit());
    // A broken pipe is ignored, because the exit that follows it gives a better explanation.
    child.stdin.on("error", () => {});
    child.stderr.setEncoding("utf8").on("data", (text: string) => {
      this.#stderrTail = (this.#stderrTail + text).slice(-STDERR_TAIL_LENGTH);
    });
    const decoder = new MessageDecoder();
    child.stdout.on("data", (chunk: Buffer) => {
      try {
        for (const message of decoder.push(chunk)) this.#receive(asRecord(message));
      } catch (error) {
        this.#end(`vmtool serve broke the protocol: ${asDisplayText((error as Error).message)}`);
      }
    });
    const params = { protocolVersion: PROTOCOL_VERSION, interactive };
    this.call("initialize", params).catch((error: Error) => this.#end(error.message));
  }

  /** Sends a request and returns its result, which has not been validated. */
  async call(method: string, params: object, { signal, awaitCancel, onOutput }: CallOptions = {}): Promise<unknown> {
    signal?.throwIfAborted();
    const id = ++this.#lastId;
    this.#send({ id, method, params });
    const { promise, resolve, reject } = Promise.withResolvers<unknown>();
    let cancelTimer: NodeJS.Timeout | undefined;
    const cancel = (): void => {
      this.#send({ method: "cancel", params: { id } });
      cancelTimer = setTimeout(() => reject(signal?.reason), awaitCancel ? CANCEL_TIMEOUT_MS : 0);
    };
    signal?.addEventListener("abort", cancel);
    this.#pending.set(id, { resolve, reject, onOutput });
    this.#keepPiAliveWhileBusy();
    try {
      return await promise;
    } finally {
      clearTimeout(cancelTimer);
      signal?.removeEventListener("abort", cancel);
      this.#pending.delete(id);
      this.#keepPiAliveWhileBusy();
    }
  }

  /** Ends the process, and resolves once it has shut down its VM and exited. */
  async close(): Promise<void> {
    this.#stderrTail = "";
    this.#end("vmtool: the session has ended");
    await this.#exit.promise;
    // A session in a pod names, as it ends, the changes that have not reached the workspace. Pi may still be drawing.
    const lastWords = asDisplayText(this.#stderrTail).trimEnd();
    if (lastWords.includes("vmtool: ")) process.once("exit", () => writeSync(process.stderr.fd, `${lastWords}\n`));
  }

  #send(message: object): void {
    this.#child.stdin.write(encodeMessage({ jsonrpc: "2.0", ...message }));
  }

  /** Handles one notification or response. Throws if it breaks the protocol. */
  #receive(message: Record<string, unknown>): void {
    if (message.method === "output") {
      const { id, data } = asRecord(message.params);
      this.#pending.get(id)?.onOutput?.(Buffer.from(asString(data), "base64"));
    } else if (message.method === "notice") {
      this.#listener.notice(asDisplayText(asRecord(message.params).message));
    } else if (message.method === "askHost") {
      this.#listener.askHost(asDisplayText(asRecord(message.params).host));
    } else if (message.method === "listening") {
      this.#listener.listening(asNumber(asRecord(message.params).port));
    } else if (message.method === "receipt") {
      const receipt = asRecord(message.params);
      this.#listener.receipt(asDisplayText(receipt.message), receipt.warning === true);
    } else if (message.error !== undefined) {
      const error = new Error(asDisplayText(asRecord(message.error).message));
      // An error with no id cannot be matched to its call, which would wait forever. So it ends the connection.
      if (message.id === null) throw error;
      this.#pending.get(message.id)?.reject(error);
    } else if (message.method === undefined) {
      this.#pending.get(message.id)?.resolve(message.result);
    }
  }

  /** Lets the process keep Node's event loop alive only while a call is pending, so that an idle VM lets Pi exit. */
  #keepPiAliveWhileBusy(): void {
    const { stdin, stdout, stderr } = this.#child;
    for (const handle of [this.#child, stdin as Socket, stdout as Socket, stderr as Socket]) {
      if (this.#pending.size > 0) handle.ref();
      else handle.unref();
    }
  }

  #handleExit(): void {
    const { exitCode, signalCode } = this.#child;
    const how = signalCode ? `was killed by ${signalCode}` : `exited with status ${exitCode}`;
    this.#end(`vmtool serve ${how}.\n${asDisplayText(this.#stderrTail)}`.trimEnd());
    this.#exit.resolve();
  }

  /** Stops the process, tells the listener, and fails every pending call with `cause`. It acts only once. */
  #end(cause: string): void {
    if (this.#ended) return;
    this.#ended = true;
    this.#child.stdout.removeAllListeners("data");
    this.#child.stdin.end();
    // If its stdin merely closed, it would still wait for the boot and for running calls, whose results nobody reads.
    if (this.#child.pid !== undefined) this.#child.kill("SIGTERM");
    const deadline = setTimeout(() => this.#child.kill("SIGKILL"), SHUTDOWN_DEADLINE_MS);
    void this.#exit.promise.then(() => clearTimeout(deadline));
    this.#listener.end(cause);
    for (const { reject } of this.#pending.values()) reject(new Error(cause));
  }
}
