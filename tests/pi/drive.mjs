// Drives a real Pi in RPC mode for the tests, which call `methods` below through JSON-RPC on stdio.
// Pi gets this process's folder and environment.
//
// A step is one of:
//   {tool, args}   {parallel: [{tool, args}, ...]}   {bang, excludeFromContext?}   {prompt}   {rpc: {type, ...}}
// and may have:
//   abortAfter  abort it once it has printed this
//   confirms    answer yes to its dialogs
//   selects     choose the option that starts so; without one, dismiss the dialog. A list has one for each dialog
//   files       paths whose state on the host to report afterwards
//   unordered   true sorts the lines; "subset" keeps only their count and the notice
//   stable      mask what differs from run to run
// In its strings, {{CWD}} is the host's workspace, {{FULL_OUTPUT}} the latest full-output log, and
// {{LONE_SURROGATE}} what the tests' JSON cannot hold.

import { spawn } from "node:child_process";
import { createHash } from "node:crypto";
import { EventEmitter } from "node:events";
import fs from "node:fs";
import path from "node:path";
import { startModel } from "./model.mjs";

const TIMEOUT_MS = 180_000;
const LOG_PATH = /\/[^\s"]*\/pi-(?:bash|codemode)-[0-9a-f]+\.\w+/g;

const model = await startModel(path.join(process.env.HOME, ".pi/agent"));
const events = new EventEmitter().setMaxListeners(0);
const seen = { ui: [], extensionErrors: [], stderr: "" };
let pi, exited;
let serial = 0;
let latestLog = "";
let confirms = false;
let selects;

const sha256 = (bytes) => createHash("sha256").update(bytes).digest("hex");
const mapStrings = (value, change) =>
  JSON.parse(JSON.stringify(value), (_key, item) => (typeof item === "string" ? change(item) : item));

/** Lines end at LF only: readline would also split at U+2028 inside JSON strings. */
function onMessages(stream, handle) {
  let partial = "";
  stream.setEncoding("utf8").on("data", (chunk) => {
    const lines = chunk.split("\n");
    lines[0] = partial + lines[0];
    partial = lines.pop();
    for (const line of lines) handle(JSON.parse(line));
  });
}

function next(matches) {
  return new Promise((resolve) => {
    events.on("event", function listener(event) {
      if (!matches(event)) return;
      events.off("event", listener);
      resolve(event);
    });
  });
}

function rpc(command) {
  const id = `request_${++serial}`;
  pi.stdin.write(`${JSON.stringify({ ...command, id })}\n`);
  return next((event) => event.type === "response" && event.id === id);
}

async function prompt(message) {
  const settled = next((event) => event.type === "agent_settled");
  const reply = await rpc({ type: "prompt", message });
  if (reply.data?.disposition === "started") await settled;
  return reply;
}

const printed = (text) => next((event) => (event.delta ?? event.partialResult?.content[0]?.text)?.includes(text));

function describeTool({ isError, result: { content, details, structuredContent } }) {
  const ofType = (wanted) => content.filter(({ type }) => type === wanted);
  const images = ofType("image").map(({ mimeType, data }) => ({ mimeType, sha256: sha256(data) }));
  const text = ofType("text").map((block) => block.text).join("\n");
  return { isError, text, images, details, structuredContent };
}

async function runTools(calls) {
  const queued = calls.map((call) => ({ ...call, callId: `call_${++serial}` }));
  const ends = queued.map(({ callId }) => next((e) => e.type === "tool_execution_end" && e.toolCallId === callId));
  model.queue.push(...queued);
  const reply = await prompt("go");
  if (!reply.success) throw new Error(reply.error);
  return (await Promise.all(ends)).map(describeTool);
}

async function run(step) {
  if (step.abortAfter) void printed(step.abortAfter).then(() => rpc({ type: step.bang ? "abort_bash" : "abort" }));
  if (step.tool) return (await runTools([step]))[0];
  if (step.parallel) {
    const results = await runTools(step.parallel);
    return { isError: results.some(({ isError }) => isError), results };
  }
  if (step.bang) {
    const reply = await rpc({ type: "bash", command: step.bang, excludeFromContext: step.excludeFromContext });
    const { output, ...details } = reply.data ?? {};
    return { isError: details.exitCode !== 0, text: output ?? reply.error, details };
  }
  const reply = await (step.prompt ? prompt(step.prompt) : rpc(step.rpc));
  return { isError: !reply.success, text: reply.error, data: reply.data };
}

function hostState(file) {
  const stat = fs.lstatSync(file, { throwIfNoEntry: false });
  if (!stat) return null;
  if (stat.isSymbolicLink()) return { link: fs.readlinkSync(file) };
  const mode = (stat.mode & 0o7777).toString(8);
  if (!stat.isFile()) return { mode, directory: stat.isDirectory() };
  const bytes = fs.readFileSync(file);
  return { mode, ...(bytes.length <= 400 ? { latin1: bytes.toString("latin1") } : { sha256: sha256(bytes) }) };
}

function reordered(text, how) {
  const [body, notice] = text.split(/\n\n(?=\[[^\n]*\]$)/);
  const lines = body.split("\n").toSorted();
  return [how === "subset" ? `<${lines.length} lines>` : lines.join("\n"), notice].filter(Boolean).join("\n\n");
}

/** Masks what differs from run to run: timings, the test's folders and the names of logs. */
function stable(value) {
  const timeless = JSON.stringify(value, (key, item) => (/^(wall_time_seconds|durationMs)$/.test(key) ? 0 : item));
  return mapStrings(JSON.parse(timeless), (text) =>
    text
      .replace(LOG_PATH, "<LOG>")
      .replace(/^Wall time .*$/m, "Wall time")
      .replaceAll(process.cwd(), "/workspace")
      .replaceAll(process.env.HOME, "<HOME>"),
  );
}

const methods = {
  /** Starts Pi, and gives its process id once it is ready. */
  async start({ program, args }) {
    pi = spawn(program, [...args, "--mode", "rpc"]);
    exited = new Promise((resolve) => {
      pi.on("error", (error) => resolve(error.message));
      pi.on("exit", (code, signal) => resolve(code ?? signal));
    });
    pi.stdin.on("error", (error) => (seen.stderr += `${error.message}\n`));
    pi.stderr.setEncoding("utf8").on("data", (chunk) => (seen.stderr += chunk));
    onMessages(pi.stdout, (event) => {
      if (event.type === "extension_error") seen.extensionErrors.push(event);
      if (event.type === "extension_ui_request") seen.ui.push(event);
      if (event.method === "confirm") {
        pi.stdin.write(`${JSON.stringify({ type: "extension_ui_response", id: event.id, confirmed: confirms })}\n`);
      }
      if (event.method === "select") {
        const wanted = Array.isArray(selects) ? selects.shift() : selects;
        const value = event.options.find((option) => option.startsWith(wanted));
        const answer = value ? { value } : { cancelled: true };
        pi.stdin.write(`${JSON.stringify({ type: "extension_ui_response", id: event.id, ...answer })}\n`);
      }
      events.emit("event", event);
    });
    await whilePiLives(rpc({ type: "get_state" }));
    return pi.pid;
  },

  async step(template) {
    const step = mapStrings(template, (text) =>
      text
        .replaceAll("{{CWD}}", process.cwd())
        .replaceAll("{{FULL_OUTPUT}}", latestLog)
        .replaceAll("{{LONE_SURROGATE}}", "\ud800"),
    );
    confirms = step.confirms === true;
    selects = step.selects;
    const result = await whilePiLives(run(step));
    latestLog = result.details?.fullOutputPath ?? result.text?.match(LOG_PATH)?.at(-1) ?? latestLog;
    if (step.files) result.files = Object.fromEntries(step.files.map((file) => [file, hostState(file)]));
    if (step.unordered && !result.isError) result.text = reordered(result.text, step.unordered);
    return step.stable ? stable(result) : result;
  },

  /** Waits until a running command prints `text`. */
  printed: ({ text }) => whilePiLives(printed(text)),
  /** Scripts the model for a Pi that the test starts itself. */
  queue: ({ calls }) => model.queue.push(...calls),
  seen: () => ({ ...seen, model: model.seen, stableModel: stable(model.seen) }),

  /** Pi's orderly shutdown; gives its exit status. */
  quit() {
    pi.stdin.end();
    return exited;
  },
};

function whilePiLives(work) {
  const death = exited.then((status) => Promise.reject(new Error(`Pi exited (${status})`)));
  return Promise.race([work, death]);
}

onMessages(process.stdin, async ({ id, method, params }) => {
  const answer = (outcome) => {
    const reply = mapStrings({ jsonrpc: "2.0", id, ...outcome }, (text) => text.toWellFormed());
    process.stdout.write(`${JSON.stringify(reply)}\n`);
  };
  const fail = (cause) => answer({ error: { message: `${cause} in ${JSON.stringify(params)}\n${seen.stderr}` } });
  const timer = setTimeout(fail, TIMEOUT_MS, "no answer");
  try {
    answer({ result: await methods[method](params) });
  } catch (error) {
    fail(error.message);
  }
  clearTimeout(timer);
});
process.stdin.on("end", () => {
  pi?.kill("SIGKILL");
  process.exit();
});
