# shellcheck shell=bash
# Yarn installs from the host's cache.

before() {
  echo '{"license": "MIT"}' >package.json
  quietly yarn add one
  rm -r node_modules
  go_offline
}

work() {
  quietly yarn install --offline --frozen-lockfile
  yarn --silent one
}

after() {
  quietly yarn check --integrity
  yarn --silent one
}
