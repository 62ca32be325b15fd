// The bash tool and `!` commands. Pi still collects, truncates and logs their output.

import { delimiter, join } from "node:path";
import {
  type BashOperations,
  createBashToolDefinition,
  type ExtensionAPI,
  getAgentDir,
} from "@earendil-works/pi-coding-agent";
import { LOG_ENTRY, pastedImages } from "./cited-paths.ts";
import { exec } from "./exec.ts";
import { withNotes } from "./notes.ts";
import { override } from "./override.ts";
import type { Sandbox } from "./sandbox.ts";
import type { Session } from "./session.ts";

export function registerShell(pi: ExtensionAPI, session: Session): void {
  override(pi, createBashToolDefinition("/"), async (id, args, signal, onUpdate, ctx) => {
    const sandbox = session.sandbox(ctx);
    const notes: string[] = [];
    const tool = createBashToolDefinition(ctx.cwd, {
      commandPrefix: pi.getSettings().shellCommandPrefix,
      operations: { exec: (command, _cwd, options) => exec(sandbox, command, options, notes) },
    });
    // After a timeout or an abort Pi throws, and names its log only in the text, which the guest could imitate.
    let log: string | undefined;
    const watchUpdate: typeof onUpdate = (update) => {
      log = update.details?.fullOutputPath;
      onUpdate?.(update);
    };
    try {
      const result = await tool.execute(id, args, signal, watchUpdate, ctx);
      for (const block of result.content) if (block.type === "text") block.text = withNotes(block.text, notes);
      return result;
    } catch (error) {
      if (log) pi.appendEntry(LOG_ENTRY, { fullOutputPath: log });
      throw new Error(withNotes((error as Error).message, notes), { cause: error });
    } finally {
      if (log) sandbox.expose([log]);
    }
  });

  pi.on("user_bash", ({ command }, ctx) => {
    const sandbox = session.sandbox(ctx);
    sandbox.expose(pastedImages(command));
    return { operations: userOperations(sandbox) };
  });
}

/** The result of a `!` command has no place for notes but its output. */
function userOperations(sandbox: Sandbox): BashOperations {
  return {
    async exec(command, _cwd, { onData, signal }) {
      const notes: string[] = [];
      let blankLine = "";
      const watchData = (data: Buffer): void => {
        blankLine = data.at(-1) === 0x0a ? "\n" : "\n\n";
        onData(data);
      };
      try {
        return await exec(sandbox, command, { onData: watchData, signal, env: userEnvironment() }, notes);
      } finally {
        if (notes.length > 0) onData(Buffer.from(`${blankLine}${notes.join("\n")}\n`));
      }
    },
  };
}

/** Pi puts the folder of the programs that it downloads on PATH, but hands `!` operations no environment. */
function userEnvironment(): NodeJS.ProcessEnv {
  const [downloads, path] = [join(getAgentDir(), "bin"), process.env.PATH];
  if (path?.split(delimiter).includes(downloads)) return process.env;
  return { ...process.env, PATH: path ? `${downloads}${delimiter}${path}` : downloads };
}
