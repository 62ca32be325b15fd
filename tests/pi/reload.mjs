// An extension that gives RPC mode the terminal's `/reload`.

export default function reload(pi) {
  pi.registerCommand("reload-now", { handler: (_arguments, ctx) => ctx.reload() });
}
