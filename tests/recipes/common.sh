# shellcheck shell=bash
# What every recipe can use. README.md describes a recipe.

# Most recipes need only some of the steps.
before() { :; }
after() { :; }

# Points the user's tools at the mock registry, in the files in which a user would do that.
configure_user() {
  mkdir -p ~/.config/{pip,uv,go} ~/.cargo ~/.m2
  printf 'registry=%s/npm/\naudit=false\nfund=false\nupdate-notifier=false\n' "$REGISTRY" >~/.npmrc
  printf 'registry "%s/npm/"\n' "$REGISTRY" >~/.yarnrc
  printf '[global]\nindex-url = %s/simple\ntrusted-host = registry.test\ndisable-pip-version-check = true\n' "$REGISTRY" \
    >~/.config/pip/pip.conf
  printf '[[index]]\nurl = "%s/simple"\ndefault = true\n' "$REGISTRY" >~/.config/uv/uv.toml
  printf '[source.crates-io]\nreplace-with = "mock"\n[source.mock]\nregistry = "sparse+%s/crates/"\n' "$REGISTRY" \
    >~/.cargo/config.toml
  printf 'GOPROXY=%s/go\nGOSUMDB=off\nGOFLAGS=-modcacherw\n' "$REGISTRY" >~/.config/go/env
  printf '<settings><mirrors><mirror><id>mock</id><mirrorOf>*</mirrorOf><url>%s/maven</url></mirror></mirrors></settings>\n' \
    "$REGISTRY" >~/.m2/settings.xml
  git config --global user.name A
  git config --global user.email a@example.test
  git config --global init.defaultBranch main
}

# Empties the registry, so that only caches are left. It works on the host alone.
go_offline() { rm -r ../registry/*; }

# Runs a command with its output among the diagnostics, which are not compared.
quietly() { "$@" >&2; }

commit_all() {
  git add --all
  git commit --quiet --message "$1"
}

# Makes the Python package `app` with the program `app`. Its build backend needs nothing from a registry.
make_python_project() {
  mkdir -p src/app
  printf 'def main():\n    print("app")\n' >src/app/__init__.py
  cat >pyproject.toml <<'END'
[project]
name = "app"
version = "1"
requires-python = ">=3.8"
dependencies = []
scripts = { app = "app:main" }

[build-system]
requires = ["uv_build"]
build-backend = "uv_build"
END
}

make_cmake_project() {
  cat >CMakeLists.txt <<'END'
cmake_minimum_required(VERSION 3.16)
project(app C)
add_library(word SHARED word.c)
add_executable(app main.c)
target_link_libraries(app word)
enable_testing()
add_test(NAME runs COMMAND app)
END
  echo 'const char *word(void) { return "one"; }' >word.c
  printf '#include <stdio.h>\nconst char *word(void);\nint main(void) { puts(word()); }\n' >main.c
}

# Waits until a server answers at a URL.
wait_for_server() { curl --silent --fail --retry 300 --retry-delay 1 --retry-connrefused --output /dev/null "$1"; }
