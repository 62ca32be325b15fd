# shellcheck shell=bash
# A tool is on PATH once it is installed.

work() {
  quietly uv tool install one
  one
}

after() {
  command -v one || echo "not on the host"
}

expected() {
  printf 'one\nnot on the host\n'
}
