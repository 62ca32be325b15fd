# shellcheck shell=bash
# A global install is writable and on PATH, although Node belongs to root.

work() {
  quietly npm install --global one
  one
}

after() {
  command -v one || echo "not on the host"
}

expected() {
  printf 'one\nnot on the host\n'
}
