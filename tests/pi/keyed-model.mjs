// A model with Anthropic's interface on 127.0.0.1, which answers only to the key in its environment.
// It runs the user's words as a command, and then quotes the output. It prints its port.

import http from "node:http";
import { json } from "node:stream/consumers";

const textOf = (content) => (typeof content === "string" ? content : content.map((part) => part.text).join(""));

const server = http.createServer(async (request, response) => {
  if (request.headers["x-api-key"] !== process.env.ANTHROPIC_API_KEY) {
    response.writeHead(401).end('{"type": "error", "error": {"type": "authentication_error", "message": "wrong key"}}');
    return;
  }
  const { content } = (await json(request)).messages.findLast(({ role }) => role === "user");
  const result = Array.isArray(content) && content.find(({ type }) => type === "tool_result");
  const [block, delta] = result
    ? [{ type: "text", text: "" }, { type: "text_delta", text: `Saw: ${textOf(result.content)}` }]
    : [
        { type: "tool_use", id: `call_${Date.now()}`, name: "bash", input: {} },
        { type: "input_json_delta", partial_json: JSON.stringify({ command: textOf(content) }) },
      ];
  const usage = { input_tokens: 1, output_tokens: 1 };
  response.writeHead(200, { "content-type": "text/event-stream" });
  for (const event of [
    { type: "message_start", message: { id: "mock", role: "assistant", content: [], usage } },
    { type: "content_block_start", index: 0, content_block: block },
    { type: "content_block_delta", index: 0, delta },
    { type: "content_block_stop", index: 0 },
    { type: "message_delta", delta: { stop_reason: result ? "end_turn" : "tool_use" }, usage },
    { type: "message_stop" },
  ]) {
    response.write(`event: ${event.type}\ndata: ${JSON.stringify(event)}\n\n`);
  }
  response.end();
});
server.listen(0, "127.0.0.1", () => console.log(server.address().port));
process.stdin.on("end", () => process.exit()).resume();
