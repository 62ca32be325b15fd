# shellcheck shell=bash
# A clean install needs only the host's cache.

before() {
  quietly npm init --yes
  quietly npm install one
  go_offline
}

work() {
  quietly npm ci
  npx one
}

after() {
  node --print 'require("one")'
}
