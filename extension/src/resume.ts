// Helps the user resume a session in the VM, and with the options that it had before.

import { existsSync, writeSync } from "node:fs";
import type { ExtensionAPI, ExtensionContext } from "@earendil-works/pi-coding-agent";
import { piCommand, vmOptions } from "./binary.ts";
import { escapeInvisible } from "./sanitize.ts";

/** The type of the entry in Pi's session file that records vmtool's options. */
const OPTIONS_ENTRY_TYPE = "vmtool-options";
/**
 * Matches the hint that Pi prints when it quits: a heading, perhaps an escape code that ends dimming, and then `pi`.
 */
const PI_RESUME_HINT = /(To resume this session:\S*\s+)pi(?= )/;
/** Matches the fork's name in the text of vmtool's options. */
const FORK_OPTION = /(?:^| )--fork[= ](\S+)/;

/**
 * Records the options in the session, and corrects Pi's hint on resuming when the user quits.
 *
 * A conversation that worked in a fork runs no call outside it until the user has agreed, because both they and the model
 * may believe that the real files are safe.
 */
export function registerResumeHandlers(pi: ExtensionAPI): void {
  // The options are recorded only when the session is used, so that opening it by mistake does not overwrite them.
  const recordOptions = async (ctx: ExtensionContext): Promise<void> => {
    const fork = abandonedFork(ctx);
    if (fork !== undefined && !(ctx.hasUI && (await confirmLeaving(fork, ctx)))) return;
    const options = currentOptions();
    if (options !== (recordedOptions(ctx) ?? "")) pi.appendEntry(OPTIONS_ENTRY_TYPE, { version: 1, options });
  };
  pi.on("before_agent_start", (_event, ctx) => recordOptions(ctx));
  pi.on("tool_call", (_event, ctx) => {
    const reason = reasonToBlock(ctx);
    return reason === undefined ? undefined : { block: true, reason };
  });
  pi.on("user_bash", async (_event, ctx) => {
    await recordOptions(ctx);
    const output = reasonToBlock(ctx);
    return output === undefined ? undefined : { result: { output, exitCode: 1, cancelled: false, truncated: false } };
  });
  pi.on("session_shutdown", ({ reason }, ctx) => {
    if (reason === "quit" && process.stdout.isTTY && ctx.mode === "tui") replaceResumeHint(ctx);
  });
}

/** Returns a warning if the session was last used with different options, and otherwise an empty list. */
export function changedOptionsWarnings(ctx: ExtensionContext): string[] {
  const earlier = recordedOptions(ctx);
  const current = currentOptions();
  if (earlier === undefined || earlier === current) return [];
  const change = `this session last ran with ${describeOptions(earlier)}, and now has ${describeOptions(current)}`;
  return [escapeInvisible(`${change}. To go on as before, quit and run: ${commandAsBefore(ctx)}`)];
}

/** Returns the command that resumes the session with its recorded options. */
function commandAsBefore(ctx: ExtensionContext): string {
  return ["vmtool pi", recordedOptions(ctx), "--session", ctx.sessionManager.getSessionId()].filter(Boolean).join(" ");
}

/** Returns the name of the fork that the session last worked in, if it does not work there now. */
function abandonedFork(ctx: ExtensionContext): string | undefined {
  const earlier = FORK_OPTION.exec(recordedOptions(ctx) ?? "")?.[1];
  return earlier === FORK_OPTION.exec(currentOptions())?.[1] ? undefined : earlier;
}

async function confirmLeaving(fork: string, { ui }: ExtensionContext): Promise<boolean> {
  const current = FORK_OPTION.exec(currentOptions())?.[1];
  const leave = current === undefined ? "Yes, change my own files" : `Yes, change the fork ${current}`;
  const question = `This conversation worked in the fork ${fork}, but this Pi was not started in it. Go on outside it?`;
  // "No" comes first, because the dialog may catch an Enter that was not meant for it.
  return (await ui.select(escapeInvisible(question), ["No", leave])) === leave;
}

function reasonToBlock(ctx: ExtensionContext): string | undefined {
  const fork = abandonedFork(ctx);
  if (fork === undefined) return undefined;
  const cause = `This call was not run, as the conversation worked in the fork ${fork}, and Pi was not started in it.`;
  return escapeInvisible(`[vmtool: ${cause} The user can quit and run: ${commandAsBefore(ctx)}]`);
}

function describeOptions(options: string): string {
  return options ? `the options ${options}` : "no options";
}

/** Returns the options as shell text. The values of `--env` are left out, because they may be secrets. */
function currentOptions(): string {
  try {
    const options = vmOptions().map((option) => option.replace(/^(--env=[^=]*)=.*/s, "$1"));
    // Sorting makes the order irrelevant, but it would separate an option from a value that is a word of its own.
    const canSort = options.every((option) => option.startsWith("--"));
    return shellJoin(canSort ? options.toSorted() : options);
  } catch {
    // The options are malformed, which every call will report.
    return "";
  }
}

/** Returns the options that the session last recorded, if any. */
function recordedOptions({ sessionManager }: ExtensionContext): string | undefined {
  const latest = sessionManager
    .getEntries()
    .findLast((entry) => entry.type === "custom" && entry.customType === OPTIONS_ENTRY_TYPE);
  if (latest?.type !== "custom") return undefined;
  const options = (latest.data as { options?: unknown } | undefined)?.options;
  return typeof options === "string" ? options : undefined;
}

/**
 * Rewrites the hint that Pi is about to print, so that it starts with `vmtool pi`.
 *
 * Pi's own hint starts plain `pi`, whose tools would run on the host. If no such hint is seen, a warning and the
 * correct command are printed at exit.
 */
function replaceResumeHint({ cwd, sessionManager }: ExtensionContext): void {
  const file = sessionManager.getSessionFile();
  if (!file || !existsSync(file)) return;
  const command = shellJoin(piCommand(cwd));
  const write = process.stdout.write.bind(process.stdout) as (...parts: unknown[]) => boolean;
  let isReplaced = false;
  process.stdout.write = (text: unknown, ...rest: unknown[]): boolean => {
    if (typeof text !== "string" || !PI_RESUME_HINT.test(text)) return write(text, ...rest);
    isReplaced = true;
    return write(text.replace(PI_RESUME_HINT, (_all, heading: string) => heading + command), ...rest);
  };
  process.once("exit", () => {
    if (isReplaced) return;
    const warning = "vmtool: A command that starts with plain `pi` would leave the VM, and run every tool on this machine.";
    const resumeCommand = `${command} ${shellJoin(["--session", file])}`;
    try {
      writeSync(process.stdout.fd, `${warning}\nTo resume this session in the VM:\n${resumeCommand}\n`);
    } catch {
      // The terminal has been closed.
    }
  });
}

/** Joins `words` into a command line for a POSIX shell. */
function shellJoin(words: string[]): string {
  return words.map(shellQuote).join(" ");
}

function shellQuote(word: string): string {
  if (/^[\w@%+=:,./-]+$/.test(word)) return word;
  return `'${escapeInvisible(word).replaceAll("'", "'\\''")}'`;
}
