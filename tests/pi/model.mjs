// A scripted OpenAI-compatible model on 127.0.0.1.

import fs from "node:fs";
import http from "node:http";
import path from "node:path";
import { json } from "node:stream/consumers";

const textOf = ({ content }) => (Array.isArray(content) ? content.map((part) => part.text).join("") : (content ?? ""));

function frame(delta, finishReason) {
  const choices = [{ index: 0, delta, finish_reason: finishReason }];
  return `data: ${JSON.stringify({ id: "mock", object: "chat.completion.chunk", model: "mock", choices })}\n\n`;
}

/**
 * Registers `mock/mock` and the text-only `mock/blind` in Pi's folder. The model makes the calls in `queue` if there
 * are any, and otherwise quotes the start of the last message. `seen` is what it was last sent.
 */
export async function startModel(agentDir) {
  const model = { queue: [], seen: null };
  const server = http.createServer(async (request, response) => {
    const { messages, tools = [] } = await json(request);
    const textsFrom = (...roles) => messages.filter(({ role }) => roles.includes(role)).map(textOf);
    model.seen = {
      systemPrompt: textsFrom("system", "developer").join("\n"),
      tools: tools.map((tool) => tool.function),
      userMessages: textsFrom("user"),
    };
    const calls = model.queue.splice(0).map(({ callId, tool, args }, index) => ({
      index,
      id: callId ?? `queued_${index}`,
      type: "function",
      function: { name: tool, arguments: JSON.stringify(args) },
    }));
    const quote = `Saw: ${textOf(messages.at(-1)).slice(0, 80)}`;
    const answer = calls.length > 0 ? { tool_calls: calls } : { content: quote };
    response.writeHead(200, { "content-type": "text/event-stream" });
    response.write(frame({ role: "assistant", ...answer }, null));
    response.end(`${frame({}, calls.length > 0 ? "tool_calls" : "stop")}data: [DONE]\n\n`);
  });
  await new Promise((resolve) => server.listen(0, "127.0.0.1", resolve));

  const limits = { contextWindow: 100_000_000, maxTokens: 4096 };
  const mock = {
    baseUrl: `http://127.0.0.1:${server.address().port}/v1`,
    api: "openai-completions",
    apiKey: "unused",
    models: [
      { id: "mock", input: ["text", "image"], ...limits },
      { id: "blind", input: ["text"], ...limits },
    ],
  };
  fs.mkdirSync(agentDir, { recursive: true });
  fs.writeFileSync(path.join(agentDir, "models.json"), JSON.stringify({ providers: { mock } }));
  return model;
}
