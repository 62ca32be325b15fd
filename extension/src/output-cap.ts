// Pi logs a command's output to the host's disk. So that the guest cannot fill that, Pi gets only its start and end.

import { formatSize } from "@earendil-works/pi-coding-agent";

const HEAD_BYTES = 64 * 1024 * 1024;
/** More than the 50 KiB that Pi shows the model. */
const TAIL_BYTES = 256 * 1024;

export class OutputCap {
  readonly #deliver: (data: Buffer) => void;
  #total = 0;
  #tail = Buffer.alloc(0);

  constructor(deliver: (data: Buffer) => void) {
    this.#deliver = deliver;
  }

  push(data: Buffer): void {
    const room = Math.max(HEAD_BYTES - this.#total, 0);
    this.#total += data.length;
    if (room > 0) this.#deliver(data.subarray(0, room));
    if (data.length > room) this.#tail = Buffer.concat([this.#tail, data.subarray(room)]).subarray(-TAIL_BYTES);
  }

  /** Delivers the end of the output, and returns a note if some was left out. */
  finish(): string[] {
    const leftOut = this.#total - HEAD_BYTES - this.#tail.length;
    const notes = leftOut > 0 ? [`[vmtool: Left out ${leftOut} bytes after the first ${formatSize(HEAD_BYTES)}.]`] : [];
    for (const note of notes) this.#deliver(Buffer.from(`\n${note}\n`));
    if (this.#tail.length > 0) this.#deliver(this.#tail);
    return notes;
  }
}
