// Keeps the sandbox and its options when a session is resumed.

import { existsSync, writeSync } from "node:fs";
import type { ExtensionAPI, ExtensionContext } from "@earendil-works/pi-coding-agent";
import { piCommand, vmOptions } from "./binary.ts";
import { oneLine } from "./replies.ts";

const OPTIONS_ENTRY = "vmtool-options";
/** What Pi prints last: a heading, which may be dimmed, and then its own name before the arguments. */
const PIS_HINT = /(To resume this session:\S*\s+)pi(?= )/;

export function registerResuming(pi: ExtensionAPI): void {
  // Only once the session is used, so that opening it by mistake does not overwrite its options.
  const record = (_event: unknown, ctx: ExtensionContext): undefined => {
    const options = currentOptions();
    if (options !== (recordedOptions(ctx) ?? "")) pi.appendEntry(OPTIONS_ENTRY, { version: 1, options });
  };
  pi.on("before_agent_start", record);
  pi.on("user_bash", record);
  pi.on("session_shutdown", ({ reason }, ctx) => {
    if (reason === "quit" && process.stdout.isTTY && ctx.mode === "tui") replaceResumeHint(ctx);
  });
}

/** Empty unless the session was last used with other options than it has now. */
export function otherOptionsWarning(ctx: ExtensionContext): string[] {
  const [earlier, now] = [recordedOptions(ctx), currentOptions()];
  if (earlier === undefined || earlier === now) return [];
  const command = ["vmtool pi", earlier, "--session", ctx.sessionManager.getSessionId()].filter(Boolean).join(" ");
  return [oneLine(`this session last ran with ${describe(earlier)}, and now has ${describe(now)}. To go on as before, quit and run: ${command}`)];
}

function describe(options: string): string {
  return options ? `the options ${options}` : "no options";
}

/** As shell text, in a fixed order, and without the values of variables, which may be secrets. */
function currentOptions(): string {
  try {
    const options = vmOptions().map((option) => option.replace(/^(--env=[^=]*)=.*/s, "$1"));
    return shellText(options.every((option) => option.startsWith("--")) ? options.toSorted() : options);
  } catch {
    // Each call fails with the cause.
    return "";
  }
}

function recordedOptions({ sessionManager }: ExtensionContext): string | undefined {
  const entry = sessionManager.getEntries().findLast((one) => one.type === "custom" && one.customType === OPTIONS_ENTRY);
  const options = entry?.type === "custom" ? (entry.data as { options?: unknown } | undefined)?.options : undefined;
  return typeof options === "string" ? options : undefined;
}

/** Pi's own hint starts plain `pi`, whose tools would run on the host. */
function replaceResumeHint({ cwd, sessionManager }: ExtensionContext): void {
  const file = sessionManager.getSessionFile();
  if (!file || !existsSync(file)) return;
  const command = shellText(piCommand(cwd));
  const write = process.stdout.write.bind(process.stdout) as (...parts: unknown[]) => boolean;
  let isReplaced = false;
  process.stdout.write = (text: unknown, ...rest: unknown[]): boolean => {
    if (typeof text !== "string" || !PIS_HINT.test(text)) return write(text, ...rest);
    isReplaced = true;
    return write(text.replace(PIS_HINT, (_all, heading: string) => heading + command), ...rest);
  };
  process.once("exit", () => {
    if (isReplaced) return;
    const warning = "vmtool: A command that starts with plain `pi` would leave the VM, and run every tool on this machine.";
    try {
      writeSync(process.stdout.fd, `${warning}\nTo resume this session in the VM:\n${command} ${shellText(["--session", file])}\n`);
    } catch {
      // The terminal has been closed.
    }
  });
}

function shellText(words: string[]): string {
  return words.map((word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${oneLine(word).replaceAll("'", "'\\''")}'`)).join(" ");
}
