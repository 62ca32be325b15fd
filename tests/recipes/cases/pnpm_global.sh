# shellcheck shell=bash
# A global install needs no `pnpm setup`.

work() {
  quietly pnpm add --global one
  one
}

expected() {
  echo one
}
