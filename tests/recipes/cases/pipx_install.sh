# shellcheck shell=bash
# A program that pipx installs is on PATH.

work() {
  quietly pipx install one
  one
}

expected() {
  echo one
}
