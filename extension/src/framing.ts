// Frames JSON-RPC messages, with one message on each line and a limit on its size.

const MAX_MESSAGE_BYTES = 64 * 1024 * 1024;
const NEWLINE = 0x0a;

/** Returns `message` as one line. Throws if it is too long. */
export function encodeMessage(message: object): string {
  // vmtool rejects JSON with a lone surrogate, so each becomes U+FFFD. Node does the same when it writes a file.
  const line = JSON.stringify(message, (_key, value) => (typeof value === "string" ? value.toWellFormed() : value));
  if (Buffer.byteLength(line) >= MAX_MESSAGE_BYTES) throw new Error("vmtool takes at most 64 MiB in a call. Split it.");
  return `${line}\n`;
}

/** Splits a byte stream into messages. */
export class MessageDecoder {
  /** The pieces of the line that is not complete yet. */
  #parts: Buffer[] = [];
  #bytes = 0;

  /** Yields the messages that `chunk` completes. Throws at one that is too long or is not JSON. */
  *push(chunk: Buffer): Generator<unknown> {
    let start = 0;
    let end = chunk.indexOf(NEWLINE);
    while (end !== -1) {
      this.#append(chunk.subarray(start, end));
      const line = Buffer.concat(this.#parts).toString();
      this.#parts = [];
      this.#bytes = 0;
      yield JSON.parse(line);
      start = end + 1;
      end = chunk.indexOf(NEWLINE, start);
    }
    this.#append(chunk.subarray(start));
  }

  #append(part: Buffer): void {
    this.#bytes += part.length;
    if (this.#bytes > MAX_MESSAGE_BYTES) throw new Error("a message exceeds 64 MiB");
    this.#parts.push(part);
  }
}
