# shellcheck shell=bash
# A program that cargo installs is on PATH.

work() {
  quietly cargo install --debug one
  one
}

expected() {
  echo one
}
