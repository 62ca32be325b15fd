# shellcheck shell=bash
# A program that npx has fetched on the host runs without the registry.

before() {
  echo '{}' >package.json
  quietly npx --yes one
  go_offline
}

work() {
  npx --offline --yes one
}
