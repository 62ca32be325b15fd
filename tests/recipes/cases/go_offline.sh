# shellcheck shell=bash
# A module is built from the host's module cache.

before() {
  quietly go mod init app
  printf 'package main\n\nimport "example.test/one"\n\nfunc main() { println(one.Name) }\n' >main.go
  quietly go mod tidy
  go_offline
}

work() {
  go build
  ./app 2>&1
  go mod verify
}

after() {
  ./app 2>&1
  go run . 2>&1
}
