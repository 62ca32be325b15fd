// Node loads this first in every process that Pi starts. If that process is another Pi, it is given vmtool's extension.

const { realpathSync } = require("node:fs");
const { dirname } = require("node:path");
const { isMainThread } = require("node:worker_threads");

/** These run no tool, and take no extension. */
const SUBCOMMANDS = ["install", "remove", "uninstall", "update", "list", "config", "auth", "mcp"];
const PI_ENTRY = /\/pi-coding-agent\/dist\/(bundle\/)?(cli|rpc-entry)\.js$/;

/** @returns {boolean} */
function isPi() {
  try {
    const script = realpathSync(process.argv[1] ?? "");
    return script === process.env.VMTOOL_PI_ENTRY || PI_ENTRY.test(script);
  } catch {
    return false;
  }
}

if (isMainThread && isPi() && !SUBCOMMANDS.includes(process.argv[2] ?? "")) {
  process.argv.splice(2, 0, "-e", dirname(__dirname));
  process.env.VMTOOL_PI_IS_CHILD = "1";
}
