// Registers the six file tools. They keep Pi's definitions, but vmtool runs each call entirely in the guest.

import {
  type AgentToolResult,
  createEditToolDefinition,
  createFindToolDefinition,
  createGrepToolDefinition,
  createLsToolDefinition,
  createReadToolDefinition,
  createWriteToolDefinition,
  type ExtensionAPI,
  type ExtensionToolContext,
  type ToolDefinition,
} from "@earendil-works/pi-coding-agent";
import { withSafeRendering } from "./edit-rendering.ts";
import { imageResult } from "./image.ts";
import { withNotes } from "./notes.ts";
import { overrideTool } from "./override.ts";
import { parseToolReply, type ToolReply } from "./replies.ts";
import type { Session } from "./session.ts";

export function registerFileTools(pi: ExtensionAPI, session: Session): void {
  /** Runs a tool in the guest and adds any pending notes. A failure is thrown, as Pi expects of a tool. */
  async function callTool(
    name: string,
    args: object,
    signal: AbortSignal | undefined,
    ctx: ExtensionToolContext,
  ): Promise<ToolReply> {
    const sandbox = session.sandbox(ctx);
    const awaitCancel = name === "write" || name === "edit";
    const answer = await sandbox.call(name, args, { signal, awaitCancel }).finally(() => {
      // After an abort, Pi's usual message replaces whatever the call returned or threw.
      if (signal?.aborted) throw new Error("Operation aborted");
    });
    const reply = parseToolReply(answer);
    const text = withNotes(reply.text, sandbox.takeNotes());
    if (reply.isError) throw new Error(text);
    return { ...reply, text };
  }

  overrideTool(pi, createReadToolDefinition("/"), async (id, args, signal, _onUpdate, ctx) => {
    const reply = await callTool("read", args, signal, ctx);
    if (!reply.image) return { ...textResult(reply), structuredContent: reply.text };
    const autoResizeImages = pi.getSettings().images?.autoResize;
    return imageResult(reply.text, reply.image, { id, autoResizeImages, signal, ctx });
  });

  const definitions = [
    createWriteToolDefinition("/"),
    withSafeRendering(createEditToolDefinition("/")),
    createGrepToolDefinition("/"),
    createFindToolDefinition("/"),
    createLsToolDefinition("/"),
  ];
  for (const definition of definitions) {
    overrideTool(pi, definition as ToolDefinition, async (_id, args, signal, _onUpdate, ctx) =>
      textResult(await callTool(definition.name, args as object, signal, ctx)),
    );
  }
}

function textResult({ text, details }: ToolReply): AgentToolResult<ToolReply["details"]> {
  return { content: [{ type: "text", text }], details };
}
