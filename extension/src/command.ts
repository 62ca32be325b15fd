// Registers the `/vmtool` command, and dispatches its subcommands.

import type { ExtensionAPI, ExtensionCommandContext } from "@earendil-works/pi-coding-agent";
import { allowGuardedPaths } from "./approval.ts";
import { showDiff } from "./diff.ts";
import { STATE_LABELS } from "./footer.ts";
import { reviewFork } from "./fork.ts";
import type { HeldQuestion } from "./held.ts";
import { hostWarnings } from "./host-warnings.ts";
import { allowHost, describePublishedPort, publishPort } from "./network.ts";
import type { Sandbox } from "./sandbox.ts";
import type { Session } from "./session.ts";
import { undo } from "./undo.ts";

export const COMMAND_NAME = "vmtool";

const SUBCOMMANDS = "undo [CALL], diff [CALL], fork, held, allow [PATH], allow-host HOST, publish [PORT]";

export function registerCommand(pi: ExtensionAPI, session: Session, held: HeldQuestion): void {
  pi.registerCommand(COMMAND_NAME, {
    description: `Show the VM that runs the tools, or: ${SUBCOMMANDS}`,
    async handler(input, ctx) {
      try {
        await dispatch(pi, session, held, input, ctx);
      } catch (error) {
        ctx.ui.notify((error as Error).message, "error");
      }
    },
  });
}

/** Runs the subcommand that the first word of `input` names. The rest of `input` is its single argument. */
async function dispatch(
  pi: ExtensionAPI,
  session: Session,
  held: HeldQuestion,
  input: string,
  ctx: ExtensionCommandContext,
): Promise<void> {
  const [, subcommand = "", argument = ""] = /^\s*(\S*)\s*(.*?)\s*$/s.exec(input) ?? [];
  switch (subcommand) {
    case "":
      return showStatus(pi, session.sandbox(ctx), ctx);
    case "undo":
      await undo(pi, session.sandbox(ctx), { to: argument || undefined }, ctx);
      return held.offer(ctx);
    case "fork":
      return reviewFork(session.sandbox(ctx), held, ctx);
    case "held":
      return held.ask(ctx);
    case "diff":
      return showDiff(session.sandbox(ctx), argument, ctx);
    case "allow":
      return allowGuardedPaths(session.sandbox(ctx), argument, ctx);
    case "allow-host":
      return allowHost(session.sandbox(ctx), argument, ctx.ui);
    case "publish":
      return publishPort(session.sandbox(ctx), argument, ctx.ui);
    default:
      throw new Error(`Write /vmtool, alone or with one of: ${SUBCOMMANDS}`);
  }
}

/** Describes the VM, after waiting for it to boot. */
async function showStatus(pi: ExtensionAPI, sandbox: Sandbox, { ui }: ExtensionCommandContext): Promise<void> {
  const info = await sandbox.info();
  const lines = [
    `VM: ${info.id}`,
    `Machine: ${STATE_LABELS[info.machine]}`,
    `Host folder: ${info.hostWorkspace}`,
    `Guest folder: ${info.guestWorkspace}`,
    ...(info.fork === undefined ? [] : [`Fork: ${info.fork} (to review and merge it: /vmtool fork)`]),
    ...(info.held === 0 ? [] : [`Held changes: ${info.held} (to review them: /vmtool held)`]),
    `Shell: ${info.shell}`,
    `Allowed hosts: ${[...info.allowedHosts, ...info.mappedHosts].join(", ") || "none"}`,
    ...info.published.map(describePublishedPort),
    ...[...hostWarnings(pi), ...info.warnings].map((warning) => `Warning: ${warning}`),
  ];
  ui.notify(lines.join("\n"), "info");
}
