#!/usr/bin/env node
// Stands in for a `vmtool serve` that passes on whatever a hostile guest says: a call's path is the JSON of its result,
// or one of the words below. The paths that it was asked to expose come back as the listing of "exposed".
// Like an older release, it cannot open secrets.

import readline from "node:readline";

const exposed = [];
const write = (text) => process.stdout.write(text);
const text = (content) => ({ content: [{ type: "text", text: content }], isError: false });

for await (const line of readline.createInterface({ input: process.stdin })) {
  const { id, method, params } = JSON.parse(line);
  const answer = (result) => write(`${JSON.stringify({ jsonrpc: "2.0", id, result })}\n`);
  if (method === "expose") exposed.push(...params.paths);

  if (method === "info") {
    answer({ id: "\u001b]0;title\u0007", machine: "qemu", hostWorkspace: "/", guestWorkspace: "/", shell: "sh" });
  } else if (method === "unstable/inspectSecret") {
    write(`${JSON.stringify({ jsonrpc: "2.0", id, error: { code: -32601, message: "Method not found" } })}\n`);
  } else if (params.path === "exposed") answer(text(exposed.join("\n")));
  else if (params.path === "long") answer(text("x".repeat(10_000_000)));
  else if (params.path === "endless") write("x".repeat(65 * 1024 * 1024));
  else if (params.path === "garbage") write("garbage\n");
  else answer(JSON.parse(params.path ?? "{}"));
}
