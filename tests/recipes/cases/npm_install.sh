# shellcheck shell=bash
# The guest uses the user's registry, and the host goes on from its lock file.

before() {
  quietly npm init --yes
  quietly npm install one
}

work() {
  quietly npm install two
  npx two
}

after() {
  quietly npm ci
  npx one
  npx two
}
