// The hosts of the network tests, all on loopback. It prints their ports as one line, and ends with its input.
//
// usage: servers.mjs FOLDER   (holds key.pem and cert.pem, files/ and git/ to serve, and gets `requests`, a log)

import { spawn } from "node:child_process";
import { createHash } from "node:crypto";
import { EventEmitter, once } from "node:events";
import { appendFileSync, readFileSync } from "node:fs";
import http from "node:http";
import http2 from "node:http2";
import net from "node:net";
import { Readable } from "node:stream";
import { setTimeout as sleep } from "node:timers/promises";
import { gzipSync } from "node:zlib";

const folder = process.argv[2];
/** An emulated client on a busy host can take minutes between connecting and speaking. */
const PATIENCE_MS = 900_000;
const signals = new EventEmitter().setMaxListeners(0);
const log = (line) => appendFileSync(`${folder}/requests`, `${line}\n`);
/** Its length is a prime, so that a lost or repeated block shows. */
const BLOCK = Buffer.from(Array.from({ length: 1_048_573 }, (_, index) => (index * index) % 251));

function* blocks(size) {
  for (let left = size; left > 0; left -= BLOCK.length) yield BLOCK.subarray(0, left);
}

const routes = {
  "": (_request, response) => response.end("ok\n"),
  async echo(request, response) {
    response.end(Buffer.concat(await request.toArray()));
  },
  /** Repeats the credentials in a header, byte by byte in the body, and in a trailer. */
  async reflect({ headers }, response) {
    const credentials = headers.authorization;
    response.writeHead(200, { "x-seen": credentials, trailer: "x-last" });
    for (const character of `${credentials}\n`) await sleep(2, response.write(character));
    response.addTrailers({ "x-last": credentials });
    response.end();
  },
  gzip({ headers }, response, always) {
    if (!always && !headers["accept-encoding"]?.includes("gzip")) return response.end(headers.authorization);
    response.writeHead(200, { "content-encoding": "gzip" });
    response.end(gzipSync(headers.authorization));
  },
  bytes(_request, response, size) {
    response.writeHead(200, { "content-length": size });
    Readable.from(blocks(Number(size)), { objectMode: false }).pipe(response);
  },
  cut(_request, response) {
    response.writeHead(200);
    response.write("half", () => setTimeout(() => response.destroy(new Error("cut")), 200));
  },
  async md5(request, response) {
    const hash = createHash("md5");
    for await (const chunk of request) hash.update(chunk);
    response.end(`${hash.digest("hex")}  -\n`);
  },
  /** The second event comes only once the client has shown that it has the first. */
  async events(_request, response) {
    response.writeHead(200, { "content-type": "text/event-stream" });
    response.write("data: one\n\n");
    await once(signals, "next");
    response.end("data: two\n\n");
  },
  next: (_request, response) => response.end(void signals.emit("next")),
  /** Answers when so many requests are waiting. */
  together(_request, response, count) {
    signals.once("together", () => response.end("ok\n"));
    if (signals.listenerCount("together") === Number(count)) signals.emit("together");
  },
  files(_request, response, path) {
    const isPage = path.endsWith("/");
    response.setHeader("content-type", isPage ? "text/html" : "application/json");
    response.end(readFileSync(`${folder}/files/${path}${isPage ? "index.html" : ""}`));
  },
  async git(request, response, path, query) {
    const expected = `Basic ${btoa(`x:${process.env.GIT_TOKEN}`)}`;
    if (request.headers.authorization !== expected) return response.writeHead(401, { "www-authenticate": "Basic" }).end();
    const env = {
      PATH: process.env.PATH,
      GIT_PROJECT_ROOT: `${folder}/git`,
      GIT_HTTP_EXPORT_ALL: "1",
      REMOTE_USER: "x",
      PATH_INFO: `/${path}`,
      QUERY_STRING: query,
      REQUEST_METHOD: request.method,
      CONTENT_TYPE: request.headers["content-type"],
      HTTP_CONTENT_ENCODING: request.headers["content-encoding"],
    };
    const backend = spawn("git", ["http-backend"], { env });
    request.pipe(backend.stdin);
    const output = Buffer.concat(await backend.stdout.toArray());
    response.setHeader("content-type", /^content-type: (.*)$/im.exec(output.toString())[1]);
    response.end(output.subarray(output.indexOf("\r\n\r\n") + 4));
  },
};

async function serve(request, response) {
  const { method, url, headers } = request;
  const own = ["authorization", "x-api-key", "x-own", "x-other"].flatMap((name) => headers[name] ?? []);
  log([method, `${headers.host ?? headers[":authority"]}${url}`, ...own].join(" "));
  const [, route, rest, query] = /^\/([^/?]*)\/?([^?]*)\??(.*)$/.exec(url);
  try {
    await routes[route](request, response, rest, query);
  } catch {
    response.writeHead(404).end();
  }
}

/** Repeats short messages, and answers `credentials` with those. */
function webSocket({ headers }, socket) {
  const key = `${headers["sec-websocket-key"]}258EAFA5-E914-47DA-95CA-C5AB0DC85B11`;
  const accept = `Sec-WebSocket-Accept: ${createHash("sha1").update(key).digest("base64")}`;
  socket.write(`HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n${accept}\r\n\r\n`);
  socket.on("data", (frame) => {
    const text = frame.subarray(6).map((byte, index) => byte ^ frame[2 + (index % 4)]);
    const reply = text.toString() === "credentials" ? Buffer.from(headers.authorization) : text;
    socket[frame[0] === 0x88 ? "end" : "write"](Buffer.concat([Buffer.from([frame[0], reply.length]), reply]));
  });
}

/** Leads every tunnel to one of our own servers, whatever host it is for. */
function tunnel({ url, headers }, socket) {
  log(`CONNECT ${url} ${headers["proxy-authorization"]}`);
  const port = { "api.test:443": ports.https, "api.test:80": ports.http }[url];
  if (!port) return socket.end("HTTP/1.1 403 Forbidden\r\n\r\n");
  socket.write("HTTP/1.1 200 OK\r\n\r\n");
  socket.pipe(net.connect(port, "127.0.0.1").on("error", () => {})).pipe(socket);
}

const [key, cert] = ["key", "cert"].map((name) => readFileSync(`${folder}/${name}.pem`));
const servers = {
  https: http2.createSecureServer({ key, cert, allowHTTP1: true, handshakeTimeout: PATIENCE_MS }, serve).on("upgrade", webSocket),
  http: http.createServer({ headersTimeout: PATIENCE_MS, requestTimeout: PATIENCE_MS }, serve).on("upgrade", webSocket),
  h2c: http2.createServer(serve),
  echo: net.createServer({ allowHalfOpen: true }, (socket) => socket.pipe(socket)),
  banner: net.createServer((socket) => socket.write("220 ready\n", () => socket.pipe(socket))),
  proxy: http.createServer().on("connect", tunnel),
};
const ports = {};
log("");
for (const [name, server] of Object.entries(servers)) {
  server.on("connection", (socket) => socket.on("error", () => {}));
  await once(server.listen(0, "127.0.0.1"), "listening");
  ports[name] = server.address().port;
}
console.log(JSON.stringify(ports));
process.stdin.on("end", () => process.exit()).resume();
