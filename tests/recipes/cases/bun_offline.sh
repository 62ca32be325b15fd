# shellcheck shell=bash
# Bun installs from the host's cache.

before() {
  echo '{}' >package.json
  quietly bun add one
  rm -r node_modules
  go_offline
}

work() {
  quietly bun install --frozen-lockfile
  bun --print 'require("one")'
}

after() {
  bun run one
}
