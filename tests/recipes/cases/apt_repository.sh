# shellcheck shell=bash
# A package and its dependency come from a repository, and can be removed.

work() {
  sudo rm -f /etc/apt/sources.list.d/*
  echo "deb [trusted=yes] $REGISTRY/apt ./" | quietly sudo tee /etc/apt/sources.list
  quietly sudo apt-get update
  quietly sudo DEBIAN_FRONTEND=noninteractive apt-get install -y tiny-two
  tiny-one
  tiny-two
  quietly sudo apt-get remove -y tiny-two
  test -e /usr/bin/tiny-two || echo removed
}

expected() {
  printf 'one\ntwo\nremoved\n'
}
