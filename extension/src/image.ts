// Passes an image that was read in the guest through Pi's own read tool, which scales and converts it.

import {
  type AgentToolResult,
  createReadToolDefinition,
  type ExtensionToolContext,
  type ReadToolDetails,
} from "@earendil-works/pi-coding-agent";
import { withNotes } from "./notes.ts";
import type { ImageContent } from "./replies.ts";

/** The parts of the model's call that Pi's read tool needs. */
interface ReadCall {
  id: string;
  autoResizeImages: boolean | undefined;
  signal: AbortSignal | undefined;
  ctx: ExtensionToolContext;
}

/** Returns the result of `read` for an image. `guestText` is the guest's caption, followed by any notes. */
export async function imageResult(
  guestText: string,
  { data, mimeType }: ImageContent,
  { id, autoResizeImages, signal, ctx }: ReadCall,
): Promise<AgentToolResult<ReadToolDetails | undefined>> {
  const operations = {
    access: async () => {},
    detectImageMimeType: async () => mimeType,
    readFile: async () => Buffer.from(data, "base64"),
  };
  const tool = createReadToolDefinition("/", { autoResizeImages, operations });
  // Pi looks the path up on the host even with these operations, so it is given a dummy path instead of the model's.
  const result = await tool.execute(id, { path: "/" }, signal, undefined, ctx);

  const [caption, image] = result.content;
  if (caption?.type !== "text") return result;
  // Pi's caption replaces the guest's, which is the first paragraph. The notes after it are kept.
  caption.text = withNotes(caption.text, guestText.split("\n\n").slice(1));
  return { ...result, structuredContent: image ? { ...image, note: caption.text } : caption.text };
}
