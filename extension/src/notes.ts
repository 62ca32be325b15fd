// The `[vmtool ...]` lines that tell the model what happened around a call.

export function withNotes(text: string, notes: string[]): string {
  return [text, notes.join("\n")].filter(Boolean).join("\n\n");
}
