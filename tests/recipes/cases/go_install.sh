# shellcheck shell=bash
# A program that go installs comes through the user's proxy, and is on PATH.

work() {
  quietly go install example.test/one/cmd/one@v1.0.0
  one 2>&1
}

expected() {
  echo one
}
