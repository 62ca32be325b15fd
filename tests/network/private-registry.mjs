// An npm registry on loopback that answers only requests with its token. It prints its port, and ends with its input.
//
// usage: REGISTRY_TOKEN=... private-registry.mjs FOLDER   (holds key.pem and cert.pem, and files/ from make-packages)

import { readFileSync } from "node:fs";
import https from "node:https";

const folder = process.argv[2];
const [key, cert] = ["key", "cert"].map((name) => readFileSync(`${folder}/${name}.pem`));
/** An emulated client on a busy host can take minutes between connecting and speaking. */
const handshakeTimeout = 900_000;

const server = https.createServer({ key, cert, handshakeTimeout }, ({ method, url, headers }, response) => {
  if (headers.authorization !== `Bearer ${process.env.REGISTRY_TOKEN}`) return response.writeHead(401).end();
  response.setHeader("content-type", "application/json");
  try {
    // The only other request that npm makes is its audit, which finds nothing.
    response.end(method === "GET" ? readFileSync(folder + url) : "{}");
  } catch {
    response.writeHead(404).end();
  }
});
server.listen(0, "127.0.0.1", () => console.log(server.address().port));
process.stdin.on("end", () => process.exit()).resume();
