# shellcheck shell=bash
# A program that pipx installs is on PATH.

before() {
  quietly pipx install one
}

work() {
  quietly pipx install two
  one
  two
}

expected() {
  printf 'one\ntwo\n'
}
