// Limits how much of a command's output reaches Pi. Pi logs it to the host's disk, which the guest must not fill.

import { formatSize } from "@earendil-works/pi-coding-agent";
import { outputOmittedNote } from "./notes.ts";

/** How much of the start of the output is delivered. */
const HEAD_BYTES = 64 * 1024 * 1024;
/** How much of the end is delivered. It is more than the 50 KiB that Pi shows the model. */
const TAIL_BYTES = 256 * 1024;

/** Delivers the start of an output as it arrives and the end when it finishes, and drops everything in between. */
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
    const notes: string[] = [];
    const omittedBytes = this.#total - HEAD_BYTES - this.#tail.length;
    if (omittedBytes > 0) {
      const note = outputOmittedNote(omittedBytes, formatSize(HEAD_BYTES));
      this.#deliver(Buffer.from(`\n${note}\n`));
      notes.push(note);
    }
    if (this.#tail.length > 0) this.#deliver(this.#tail);
    return notes;
  }
}
