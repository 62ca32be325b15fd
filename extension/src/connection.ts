// One `vmtool serve` process, and JSON-RPC on its stdio.

import { type ChildProcessWithoutNullStreams, spawn } from "node:child_process";
import type { Socket } from "node:net";
import type { Command } from "./binary.ts";
import { Decoder, encode } from "./framing.ts";
import { displayText, number, record, string } from "./replies.ts";

const PROTOCOL_VERSION = 1;
const STDERR_TAIL_LENGTH = 4096;
/** How long a dead process's children may keep its pipes open before its last words are taken as complete. */
const LAST_WORDS_MS = 500;
/** How long vmtool may take from SIGTERM to its exit, most of it to flush a kept disk. It is `shutdown::DEADLINE` there. */
const SHUTDOWN_DEADLINE_MS = 40_000;
const CANCEL_MS = 10_000;

export interface CallOptions {
  signal?: AbortSignal;
  /** Whether an aborted call waits for vmtool to stop it, as one that changes things should. */
  awaitCancel?: boolean;
  onOutput?(data: Buffer): void;
}

export interface Listener {
  notice(message: string): void;
  askHost(host: string): void;
  listening(port: number): void;
  receipt(message: string, isWarning: boolean): void;
  end(cause: string): void;
}

interface Pending extends Pick<CallOptions, "onOutput"> {
  resolve(result: unknown): void;
  reject(error: Error): void;
}

export class Connection {
  readonly #child: ChildProcessWithoutNullStreams;
  readonly #listener: Listener;
  readonly #pending = new Map<unknown, Pending>();
  readonly #gone = Promise.withResolvers<void>();
  #lastId = 0;
  #stderr = "";
  #ended = false;

  constructor({ program, args, env }: Command, listener: Listener, interactive: boolean) {
    this.#listener = listener;
    // Detached, so that Ctrl+C in Pi's terminal misses it. It ends when its input does, even if Pi is killed.
    const child = (this.#child = spawn(program, args, { detached: true, env }));
    child.on("error", (error) => this.#end(`cannot run ${program}: ${error.message}`));
    child.on("exit", () => setTimeout(() => this.#exited(), LAST_WORDS_MS).unref());
    child.on("close", () => this.#exited());
    // A broken pipe is followed by the exit, which names the cause.
    child.stdin.on("error", () => {});
    child.stderr.setEncoding("utf8").on("data", (text: string) => {
      this.#stderr = (this.#stderr + text).slice(-STDERR_TAIL_LENGTH);
    });
    const decoder = new Decoder();
    child.stdout.on("data", (chunk: Buffer) => {
      try {
        for (const message of decoder.push(chunk)) this.#receive(record(message));
      } catch (error) {
        this.#end(`vmtool serve broke the protocol: ${displayText((error as Error).message)}`);
      }
    });
    const greeting = { protocolVersion: PROTOCOL_VERSION, interactive };
    this.call("initialize", greeting).catch((error: Error) => this.#end(error.message));
  }

  async call(method: string, params: object, { signal, awaitCancel, onOutput }: CallOptions = {}): Promise<unknown> {
    signal?.throwIfAborted();
    const id = ++this.#lastId;
    this.#send({ id, method, params });
    const { promise, resolve, reject } = Promise.withResolvers<unknown>();
    let patience: NodeJS.Timeout | undefined;
    const cancel = (): void => {
      this.#send({ method: "cancel", params: { id } });
      patience = setTimeout(() => reject(signal?.reason), awaitCancel ? CANCEL_MS : 0);
    };
    signal?.addEventListener("abort", cancel);
    this.#pending.set(id, { resolve, reject, onOutput });
    this.#holdPiOpenIfBusy();
    try {
      return await promise;
    } finally {
      clearTimeout(patience);
      signal?.removeEventListener("abort", cancel);
      this.#pending.delete(id);
      this.#holdPiOpenIfBusy();
    }
  }

  /** Ends the process, which first shuts its VM down. */
  close(): Promise<void> {
    this.#end("vmtool: the session has ended");
    return this.#gone.promise;
  }

  #send(message: object): void {
    this.#child.stdin.write(encode({ jsonrpc: "2.0", ...message }));
  }

  #receive(message: Record<string, unknown>): void {
    if (message.method === "output") {
      const { id, data } = record(message.params);
      this.#pending.get(id)?.onOutput?.(Buffer.from(string(data), "base64"));
    } else if (message.method === "notice") {
      this.#listener.notice(displayText(record(message.params).message));
    } else if (message.method === "askHost") {
      this.#listener.askHost(displayText(record(message.params).host));
    } else if (message.method === "listening") {
      this.#listener.listening(number(record(message.params).port));
    } else if (message.method === "receipt") {
      const receipt = record(message.params);
      this.#listener.receipt(displayText(receipt.message), receipt.warning === true);
    } else if (message.error !== undefined) {
      const error = new Error(displayText(record(message.error).message));
      // With no id to go by, some call would wait for ever.
      if (message.id === null) throw error;
      this.#pending.get(message.id)?.reject(error);
    } else if (message.method === undefined) {
      this.#pending.get(message.id)?.resolve(message.result);
    }
  }

  /** An idle VM must not keep Node's event loop, and so Pi, alive. */
  #holdPiOpenIfBusy(): void {
    const { stdin, stdout, stderr } = this.#child;
    for (const handle of [this.#child, stdin as Socket, stdout as Socket, stderr as Socket]) {
      if (this.#pending.size > 0) handle.ref();
      else handle.unref();
    }
  }

  #exited(): void {
    const { exitCode, signalCode } = this.#child;
    const how = signalCode ? `was killed by ${signalCode}` : `exited with status ${exitCode}`;
    this.#end(`vmtool serve ${how}.\n${displayText(this.#stderr)}`.trimEnd());
    this.#gone.resolve();
  }

  #end(cause: string): void {
    if (this.#ended) return;
    this.#ended = true;
    this.#child.stdout.removeAllListeners("data");
    this.#child.stdin.end();
    // The end of its input alone would let it wait for a boot and for calls whose results nobody reads.
    if (this.#child.pid !== undefined) this.#child.kill("SIGTERM");
    const deadline = setTimeout(() => this.#child.kill("SIGKILL"), SHUTDOWN_DEADLINE_MS);
    void this.#gone.promise.then(() => clearTimeout(deadline));
    this.#listener.end(cause);
    for (const { reject } of this.#pending.values()) reject(new Error(cause));
  }
}
