# shellcheck shell=bash
# What the scripts share. Sourcing it moves to the top of the repository.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
repository=$PWD
# shellcheck disable=SC2034 # for the scripts that source this
vmtool=${CARGO_TARGET_DIR:-$repository/target}/release/vmtool

say() { printf '\n==> %s\n' "$*" >&2; }

fail() {
  echo "${0##*/}: $*" >&2
  exit 1
}

# Installs those of the given Debian packages that are missing, and says which.
install_packages() {
  if ! command -v apt-get >/dev/null; then
    say "This is not Debian or Ubuntu: make sure that you have the equivalents of $*"
    return
  fi
  local package missing=() as_root=()
  for package; do
    [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  say "Installing ${missing[*]}"
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq || say "Some package lists could not be updated; going on with the others"
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
}

build_vmtool() {
  command -v cargo >/dev/null || fail "cargo is missing; install Rust with rustup"
  install_packages build-essential e2fsprogs qemu-system-x86
  say "Building vmtool"
  cargo build --release --locked
}

# Builds the tuned kernel as the given file, with its source beside it, unless that is up to date.
build_tuned_kernel() {
  install_packages flex bison bc libelf-dev xz-utils
  say "Building the tuned kernel"
  kernel-config/build --keep-source --output "$1" >&2
}
