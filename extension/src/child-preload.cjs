// Node preloads this script in every Node process that Pi starts. If that process is another Pi, the script adds
// vmtool's extension to its arguments. `child-pi.ts` sets this up.

const { realpathSync } = require("node:fs");
const { dirname } = require("node:path");
const { isMainThread } = require("node:worker_threads");

/** Pi's subcommands, which run no tools and do not accept an extension. */
const SUBCOMMANDS = ["install", "remove", "uninstall", "update", "list", "config", "auth", "mcp"];
/** Matches the entry scripts in Pi's package. */
const PI_ENTRY = /\/pi-coding-agent\/dist\/(bundle\/)?(cli|rpc-entry)\.js$/;

/**
 * Whether this process is running Pi.
 *
 * @returns {boolean}
 */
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
