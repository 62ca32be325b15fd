// Stands before a registry as a public one's front does: it wants a bearer token, and sends downloads elsewhere.
// It prints its port, notes each download in `downloads`, and holds the second half of a large one while `stall` exists.
// Each line of the file `refusals`, `STATUS RETRY-AFTER PATH`, is its answer to one request whose path starts so.

import fs from "node:fs";
import http from "node:http";
import { setTimeout } from "node:timers/promises";

const [registry, login] = process.argv.slice(2);
const listen = (handler) =>
  new Promise((resolve) => {
    const server = http.createServer(handler).listen(0, "127.0.0.1", () => resolve(server.address().port));
  });

async function relay(request, response) {
  const answer = await fetch(`http://${registry}${request.url}`, { headers: { accept: request.headers.accept ?? "*/*" } });
  const body = Buffer.from(await answer.arrayBuffer());
  response.writeHead(answer.status, Object.fromEntries(answer.headers));
  response.write(body.subarray(0, body.length >> 1));
  while (body.length > 100_000 && fs.existsSync("stall")) await setTimeout(20);
  response.end(body.subarray(body.length >> 1));
}

const storage = await listen((request, response) => {
  fs.appendFileSync("downloads", `${request.url} ${request.headers.authorization ?? "anonymous"}\n`);
  return relay(request, response);
});

/** Answers with the first line of `refusals` and removes it, if that line is for this request. */
function refuse(request, response) {
  const [first, ...rest] = fs.existsSync("refusals") ? fs.readFileSync("refusals", "utf8").split("\n") : [""];
  const [status, retryAfter, path] = first.split(" ");
  if (!path || !request.url.startsWith(path)) return false;
  fs.writeFileSync("refusals", rest.join("\n"));
  response.writeHead(Number(status), { "retry-after": retryAfter }).end();
  return true;
}

const front = await listen((request, response) => {
  const { authorization } = request.headers;
  if (refuse(request, response)) return;
  if (request.url.startsWith("/token")) {
    const isKnown = authorization === `Basic ${btoa(login)}`;
    response.writeHead(isKnown ? 200 : 401).end(isKnown ? '{"token": "granted"}' : "{}");
  } else if (authorization !== "Bearer granted") {
    response.writeHead(401, { "www-authenticate": `Bearer realm="http://127.0.0.1:${front}/token",service="front"` }).end();
  } else if (request.url.includes("/blobs/")) {
    response.writeHead(307, { location: `http://127.0.0.1:${storage}${request.url}` }).end();
  } else {
    void relay(request, response);
  }
});
console.log(front);
process.stdin.on("end", () => process.exit()).resume();
