// Wraps Pi's renderers for the edit tool, so that they neither read host files nor print control characters.

import type { createEditToolDefinition } from "@earendil-works/pi-coding-agent";
import { stripControlCharacters } from "./sanitize.ts";

type EditTool = ReturnType<typeof createEditToolDefinition>;

/** Returns a copy of `tool` with the wrapped renderers. */
export function withSafeRendering(tool: EditTool): EditTool {
  const { renderCall, renderResult } = tool;
  const safeTool = { ...tool };
  if (renderCall) {
    // Once the arguments are complete, Pi reads the host's file at that path to preview the edit. Reporting them as
    // incomplete prevents that. The user still sees the diff, in the result.
    safeTool.renderCall = (args, theme, context) => renderCall(args, theme, { ...context, argsComplete: false });
  }
  if (renderResult) {
    // Unlike the other tools' renderers, this one prints control characters as they are.
    safeTool.renderResult = ({ content, details }, ...rest) => {
      const safeContent = content.map((part) =>
        part.type === "text" ? { ...part, text: stripControlCharacters(part.text) } : part,
      );
      const safeDetails = details?.diff ? { ...details, diff: stripControlCharacters(details.diff) } : details;
      return renderResult({ content: safeContent, details: safeDetails }, ...rest);
    };
  }
  return safeTool;
}
