# shellcheck shell=bash
# Neither side rebuilds what the other has built.

before() {
  make_cmake_project
  rm CMakeLists.txt
  printf 'CFLAGS = -MMD\nmain: main.o word.o\n-include *.d\n' >Makefile
  quietly make
}

work() {
  make
  touch word.c
  make
}

after() {
  make
  ./main
}
