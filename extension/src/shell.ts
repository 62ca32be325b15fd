// Runs the bash tool and `!` commands in the VM. Pi still collects, truncates and logs their output.

import { delimiter, join } from "node:path";
import {
  type BashOperations,
  createBashToolDefinition,
  type ExtensionAPI,
  getAgentDir,
} from "@earendil-works/pi-coding-agent";
import { LOG_ENTRY_TYPE, pastedImages } from "./cited-paths.ts";
import { exec } from "./exec.ts";
import type { HeldQuestion } from "./held.ts";
import { withNotes } from "./notes.ts";
import { overrideTool } from "./override.ts";
import type { Sandbox } from "./sandbox.ts";
import type { Session } from "./session.ts";

export function registerShell(pi: ExtensionAPI, session: Session, held: HeldQuestion): void {
  overrideTool(pi, createBashToolDefinition("/"), async (id, args, signal, onUpdate, ctx) => {
    const sandbox = session.sandbox(ctx);
    const notes: string[] = [];
    const tool = createBashToolDefinition(ctx.cwd, {
      commandPrefix: pi.getSettings().shellCommandPrefix,
      operations: { exec: (command, _cwd, options) => exec(sandbox, command, options, notes) },
    });
    // The path of Pi's log is taken from its progress updates. After a timeout or an abort, Pi throws an error that has
    // the path only in its text, where the guest could forge one.
    let logPath: string | undefined;
    const watchUpdate: typeof onUpdate = (update) => {
      logPath = update.details?.fullOutputPath;
      onUpdate?.(update);
    };
    try {
      const result = await tool.execute(id, args, signal, watchUpdate, ctx);
      for (const block of result.content) {
        if (block.type === "text") block.text = withNotes(block.text, notes);
      }
      return result;
    } catch (error) {
      if (logPath) pi.appendEntry(LOG_ENTRY_TYPE, { fullOutputPath: logPath });
      throw new Error(withNotes((error as Error).message, notes), { cause: error });
    } finally {
      if (logPath) sandbox.expose([logPath]);
    }
  });

  pi.on("user_bash", ({ command }, ctx) => {
    const sandbox = session.sandbox(ctx);
    sandbox.expose(pastedImages(command));
    return { operations: userOperations(sandbox, () => held.offer(ctx)) };
  });
}

/**
 * Returns the operations for a `!` command, which call `onEnd` when it is over. Its result has no field for notes, so
 * they are appended to its output.
 */
function userOperations(sandbox: Sandbox, onEnd: () => void): BashOperations {
  return {
    async exec(command, _cwd, { onData, signal }) {
      const notes: string[] = [];
      // This puts one blank line between the output, if there is any, and the notes.
      let separator = "";
      const watchData = (data: Buffer): void => {
        separator = data.at(-1) === 0x0a ? "\n" : "\n\n";
        onData(data);
      };
      try {
        return await exec(sandbox, command, { onData: watchData, signal, env: userEnvironment() }, notes);
      } finally {
        if (notes.length > 0) onData(Buffer.from(`${separator}${notes.join("\n")}\n`));
        onEnd();
      }
    },
  };
}

/**
 * Returns the environment for a `!` command, with the folder of the programs that Pi downloads on `PATH`.
 *
 * Pi does the same for its own shell, but passes no environment to the operations of a `!` command.
 */
function userEnvironment(): NodeJS.ProcessEnv {
  const downloads = join(getAgentDir(), "bin");
  const path = process.env.PATH;
  if (path?.split(delimiter).includes(downloads)) return process.env;
  return { ...process.env, PATH: path ? `${downloads}${delimiter}${path}` : downloads };
}
