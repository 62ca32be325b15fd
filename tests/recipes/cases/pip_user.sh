# shellcheck shell=bash
# A program that is installed for the user is on PATH.

work() {
  quietly python3 -m pip install --user --break-system-packages one
  one
}

expected() {
  echo one
}
