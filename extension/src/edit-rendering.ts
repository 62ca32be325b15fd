// Pi's rendering of an edit, without its reach into the host.

import type { createEditToolDefinition } from "@earendil-works/pi-coding-agent";
import { printable } from "./replies.ts";

type EditTool = ReturnType<typeof createEditToolDefinition>;

export function withSafeRendering(tool: EditTool): EditTool {
  const { renderCall, renderResult } = tool;
  return {
    ...tool,
    // Once the arguments are complete, Pi previews the edit on the host's file of that name. The result has the diff.
    renderCall: renderCall && ((args, theme, context) => renderCall(args, theme, { ...context, argsComplete: false })),
    // Unlike the other tools' renderers, this one prints control characters as they are.
    renderResult:
      renderResult &&
      (({ content, details }, ...rest) =>
        renderResult(
          {
            content: content.map((part) => (part.type === "text" ? { ...part, text: printable(part.text) } : part)),
            details: details?.diff ? { ...details, diff: printable(details.diff) } : details,
          },
          ...rest,
        )),
  };
}
