// The six file tools: Pi's definitions, executed whole by vmtool.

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
import { override } from "./override.ts";
import { parseToolReply, type ToolReply } from "./replies.ts";
import type { Session } from "./session.ts";

export function registerFileTools(pi: ExtensionAPI, session: Session): void {
  async function run(
    name: string,
    args: object,
    signal: AbortSignal | undefined,
    ctx: ExtensionToolContext,
  ): Promise<ToolReply> {
    const sandbox = session.sandbox(ctx);
    const awaitCancel = name === "write" || name === "edit";
    const answer = await sandbox.call(name, args, { signal, awaitCancel }).finally(() => {
      if (signal?.aborted) throw new Error("Operation aborted");
    });
    const reply = parseToolReply(answer);
    const text = withNotes(reply.text, sandbox.takeNotes());
    if (reply.isError) throw new Error(text);
    return { ...reply, text };
  }

  override(pi, createReadToolDefinition("/"), async (id, args, signal, _onUpdate, ctx) => {
    const reply = await run("read", args, signal, ctx);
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
    override(pi, definition as ToolDefinition, async (_id, args, signal, _onUpdate, ctx) =>
      textResult(await run(definition.name, args as object, signal, ctx)),
    );
  }
}

function textResult({ text, details }: ToolReply): AgentToolResult<ToolReply["details"]> {
  return { content: [{ type: "text", text }], details };
}
