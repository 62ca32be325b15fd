# shellcheck shell=bash
# A build folder that the guest makes works on the host.

before() {
  make_cmake_project
}

work() {
  quietly cmake -S . -B build
  quietly cmake --build build
}

after() {
  build/app
  sed --in-place s/one/two/ word.c
  quietly cmake --build build
  build/app
}
