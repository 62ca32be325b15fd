// An extension that gives RPC mode the terminal's `/tree`.

export default function rewind(pi) {
  pi.registerCommand("go-to", { handler: (entryId, ctx) => ctx.navigateTree(entryId) });
}
