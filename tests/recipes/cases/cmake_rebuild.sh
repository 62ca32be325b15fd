# shellcheck shell=bash
# The guest goes on in the host's build folder, and the host in the guest's.

before() {
  make_cmake_project
  quietly cmake -S . -B build
  quietly cmake --build build
}

work() {
  sed --in-place s/one/two/ word.c
  quietly cmake -S . -B build
  cmake --build build | grep --count Building
  build/app
}

after() {
  cmake --build build | grep --count Building || true
  quietly ctest --test-dir build
  build/app
}
