// Formats lists so that they fit a dialog.

/** The most items that a dialog lists. More would not fit. */
const MAX_LISTED = 8;

/** Lists the first few of `lines`, and says how many more of `totalCount` there are. */
export function abbreviatedList(lines: string[], totalCount = lines.length): string {
  const shown = lines.slice(0, MAX_LISTED);
  if (totalCount > shown.length) shown.push(`and ${totalCount - shown.length} more`);
  return shown.join("\n");
}

/** Formats a number with a noun that has a regular plural, as in `1 file` or `2 files`. */
export function count(number: number, noun: string): string {
  return `${number} ${noun}${number === 1 ? "" : "s"}`;
}
