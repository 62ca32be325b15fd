// A Pi extension that notes how long each tool call takes within Pi, in milliseconds.

import { appendFileSync } from "node:fs";

export default function stopwatch(pi) {
  let start;
  pi.on("tool_execution_start", () => void (start = performance.now()));
  pi.on("tool_execution_end", () => appendFileSync(process.env.STOPWATCH, `${performance.now() - start}\n`));
}
