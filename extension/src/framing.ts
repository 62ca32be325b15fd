// One JSON message per line, of a bounded size.

const MAX_MESSAGE_BYTES = 64 * 1024 * 1024;
const NEWLINE = 0x0a;

export function encode(message: object): string {
  // Half a surrogate pair is not valid JSON to vmtool. Node, too, would write it to a file as U+FFFD.
  const line = JSON.stringify(message, (_key, value) => (typeof value === "string" ? value.toWellFormed() : value));
  if (Buffer.byteLength(line) >= MAX_MESSAGE_BYTES) throw new Error("vmtool takes at most 64 MiB in a call. Split it.");
  return `${line}\n`;
}

export class Decoder {
  #parts: Buffer[] = [];
  #bytes = 0;

  /** The messages that `chunk` completes. Throws at one that is too long or is not JSON. */
  *push(chunk: Buffer): Generator<unknown> {
    let start = 0;
    for (let end; (end = chunk.indexOf(NEWLINE, start)) !== -1; start = end + 1) {
      this.#keep(chunk.subarray(start, end));
      const line = Buffer.concat(this.#parts.splice(0)).toString();
      this.#bytes = 0;
      yield JSON.parse(line);
    }
    this.#keep(chunk.subarray(start));
  }

  #keep(part: Buffer): void {
    this.#bytes += part.length;
    if (this.#bytes > MAX_MESSAGE_BYTES) throw new Error("a message exceeds 64 MiB");
    this.#parts.push(part);
  }
}
