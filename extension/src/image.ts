// Has Pi's own read tool scale and convert an image that was read in the guest.

import {
  type AgentToolResult,
  createReadToolDefinition,
  type ExtensionToolContext,
  type ReadToolDetails,
} from "@earendil-works/pi-coding-agent";
import { withNotes } from "./notes.ts";
import type { Image } from "./replies.ts";

interface Call {
  id: string;
  autoResizeImages: boolean | undefined;
  signal: AbortSignal | undefined;
  ctx: ExtensionToolContext;
}

export async function imageResult(
  guestText: string,
  { data, mimeType }: Image,
  { id, autoResizeImages, signal, ctx }: Call,
): Promise<AgentToolResult<ReadToolDetails | undefined>> {
  const operations = {
    access: async () => {},
    detectImageMimeType: async () => mimeType,
    readFile: async () => Buffer.from(data, "base64"),
  };
  const tool = createReadToolDefinition("/", { autoResizeImages, operations });
  // Pi probes the host for the path whatever the operations, so it does not get the model's.
  const result = await tool.execute(id, { path: "/" }, signal, undefined, ctx);

  const [caption, image] = result.content;
  if (caption?.type !== "text") return result;
  // Pi's caption replaces the guest's, which is the first paragraph.
  caption.text = withNotes(caption.text, guestText.split("\n\n").slice(1));
  return { ...result, structuredContent: image ? { ...image, note: caption.text } : caption.text };
}
