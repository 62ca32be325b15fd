// Keeps vmtool's item in Pi's footer up to date.

import type { ExtensionContext } from "@earendil-works/pi-coding-agent";
import type { VmState } from "./sandbox.ts";

/** What the user sees for each state of the VM. */
export const STATE_LABELS: Record<VmState, string> = {
  kvm: "kvm",
  qemu: "qemu (emulated)",
  starting: "starting",
  down: "no VM",
};

/** What the footer tells. */
interface FooterFacts {
  state: VmState;
  /** The name of the fork that the session works in. */
  fork?: string;
  /** How many held changes wait for the user. */
  heldCount: number;
}

/** The footer item of one Pi session, such as `vmtool: kvm, fork docs, 2 held`. */
export class Footer {
  readonly #ui: ExtensionContext["ui"];
  #facts: FooterFacts = { state: "starting", heldCount: 0 };
  #shown?: string;

  constructor(ui: ExtensionContext["ui"]) {
    this.#ui = ui;
  }

  get facts(): Readonly<FooterFacts> {
    return this.#facts;
  }

  update(changed: Partial<FooterFacts>): void {
    this.#facts = { ...this.#facts, ...changed };
    const { state, fork, heldCount } = this.#facts;
    const parts = [STATE_LABELS[state], fork && `fork ${fork}`, heldCount > 0 && `${heldCount} held`];
    const text = `vmtool: ${parts.filter(Boolean).join(", ")}`;
    if (text !== this.#shown) this.#ui.setStatus("vmtool", text);
    this.#shown = text;
  }
}
