// Words the extension's own `[vmtool: ...]` notes, which tell the model what happened around a call.
//
// The bridge sends further notes of the same form, already worded, in its replies.

/** Follows the first result after a VM has been lost and replaced. */
export const VM_RESTARTED_NOTE =
  "[vmtool: A new VM was started. Background jobs and files outside the workspace are gone, unless on a kept disk, which may lack the last writes.]";

/** Follows a command that had no timeout of its own, and was killed at the one in vmtool's config. */
export const CONFIGURED_TIMEOUT_NOTE = "[vmtool: The command reached the configured timeout and was killed.]";

/** Follows a text from vmtool that exceeded the extension's limit on its length. */
export const TEXT_TRUNCATED_NOTE = "[vmtool: This text was cut short.]";

/** Marks the gap in a command's output. `headSize` is the formatted size of the output before the gap. */
export function outputOmittedNote(omittedBytes: number, headSize: string): string {
  return `[vmtool: Left out ${omittedBytes} bytes after the first ${headSize}.]`;
}

/** Appends `notes` to `text` as one paragraph, with one note on each line. */
export function withNotes(text: string, notes: string[]): string {
  return [text, notes.join("\n")].filter(Boolean).join("\n\n");
}
