# shellcheck shell=bash
# APT resolves a package's dependencies with the host's database.

before() {
  cp ../registry/apt/one.deb .
}

work() {
  quietly sudo -n apt-get install -y ./one.deb
  tiny-one
  id --name --user tiny-one
}

after() {
  command -v tiny-one || echo "not on the host"
}

expected() {
  printf 'one\ntiny-one\nnot on the host\n'
}
