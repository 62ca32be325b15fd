// An extension that starts a second Pi, with none of the first one's extensions, as subagent extensions do.

import { execFile } from "node:child_process";

export default function subagent(pi) {
  pi.registerCommand("subagent", {
    handler: () =>
      new Promise((resolve, reject) => {
        const args = [process.argv[1], "--mode", "json", "-p", "--no-session", "Task: go"];
        execFile(process.execPath, args, (error) => (error ? reject(error) : resolve())).stdin.end();
      }),
  });
}
