// vmtool's extension for Pi, with one more tool: `ping` makes an empty round trip to the guest, in the VM of the others.

import { Sandbox } from "../../extension/src/sandbox.ts";
import vmtool from "../../extension/src/vmtool.ts";

export default function vmtoolWithPing(pi) {
  let sandbox;
  const { boot } = Sandbox.prototype;
  Sandbox.prototype.boot = function () {
    sandbox = this;
    boot.call(this);
  };
  vmtool(pi);
  pi.registerTool({
    name: "ping",
    label: "ping",
    description: "Makes an empty round trip to the guest.",
    parameters: { type: "object", properties: {} },
    async execute() {
      await sandbox.call("unstable/ping", {});
      return { content: [{ type: "text", text: "" }] };
    },
  });
}
