// The official MCP client, driven by JSON-RPC on standard input and output.

import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const require = createRequire(process.argv[2]);
const { Client } = require("@modelcontextprotocol/client");
const { StdioClientTransport } = require("@modelcontextprotocol/client/stdio");

let client;
const [progress, errors] = [[], []];
const aborting = new AbortController();

const methods = {
  async connect({ command, args, mode }) {
    client = new Client({ name: "test", version: "1" }, { versionNegotiation: { mode } });
    // oxlint-disable-next-line unicorn/prefer-add-event-listener -- it has no such method
    client.onerror = (error) => errors.push(error.message);
    const transport = new StdioClientTransport({ command, args, env: process.env });
    await client.connect(transport);
    return { pid: transport.pid, server: client.getServerVersion(), instructions: client.getInstructions() };
  },
  list: () => client.listTools(),
  call: ({ abortable, ...params }) =>
    client.callTool(params, {
      signal: abortable ? aborting.signal : undefined,
      onprogress: (report) => progress.push(report),
      resetTimeoutOnProgress: true,
    }),
  abort: () => aborting.abort(),
  seen: () => ({ progress, errors }),
};

async function answer({ id, method, params }) {
  try {
    console.log(JSON.stringify({ id, result: (await methods[method](params)) ?? null }));
  } catch (error) {
    console.log(JSON.stringify({ id, error: { code: error.code, message: error.message } }));
  }
}

for await (const line of createInterface({ input: process.stdin })) void answer(JSON.parse(line));
await client?.close();
