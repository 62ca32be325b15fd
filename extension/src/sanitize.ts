// Makes untrusted text safe to print on the user's terminal.

/** Removes all control characters except newline and tab, so that the text cannot send commands to the terminal. */
export function stripControlCharacters(text: string): string {
  return text.replace(/[^\P{Cc}\n\t]/gu, "");
}

/** Writes line breaks and other invisible characters as `\u{...}`, so that one name cannot be disguised as another. */
export function escapeInvisible(text: string): string {
  return text.replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (character) => `\\u{${character.codePointAt(0)?.toString(16)}}`);
}
