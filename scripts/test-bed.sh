# shellcheck shell=bash
# The programs that tests and benchmarks need, and the ordinary user who runs them.
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
# shellcheck source=scripts/debian-archive.sh
source scripts/debian-archive.sh

# Root's home folder is closed to others, so what its test user needs is kept elsewhere.
if ((EUID == 0)); then
  test_user="vmtool-test"
  bed=/var/tmp/vmtool-test
else
  test_user=
  bed=${XDG_CACHE_HOME:-$HOME/.cache}/vmtool-test
fi
mkdir -p "$bed"
[[ -O $bed && ! -L $bed ]] || fail "$bed belongs to someone else; remove it"
tools=$bed/tools
stage=$bed/stage
export PATH=$tools/node/bin:$tools/bin:$PATH

# Pi needs Node 22.19, and on its own also recent versions of ripgrep and fd.
get_node() {
  [[ -e $tools/node/complete ]] && return
  say "Getting Node, ripgrep and fd"
  rm -rf "$tools/node"
  if command -v micromamba >/dev/null; then
    micromamba create -q -y -p "$tools/node" -c conda-forge 'nodejs>=22.19,<23' ripgrep fd-find >/dev/null
  else
    command -v npm >/dev/null || install_packages npm
    npm install --silent --global --prefix "$tools/node" node@22 npm@10
    cargo install --quiet --locked --root "$tools/node" ripgrep fd-find
  fi
  touch "$tools/node/complete"
  hash -r
}

get_extension_packages() {
  get_node
  [[ extension/node_modules/.package-lock.json -nt extension/package-lock.json ]] && return
  say "Getting Pi and the extension's linters"
  (cd extension && npm ci --silent --no-audit --no-fund)
}

get_cargo_deny() {
  command -v cargo-deny >/dev/null && return
  if command -v micromamba >/dev/null; then
    micromamba create -q -y -p "$tools/deny" -c conda-forge cargo-deny >/dev/null
    mkdir -p "$tools/bin"
    ln -sf ../deny/bin/cargo-deny "$tools/bin"
  else
    cargo install --quiet --locked --root "$tools" cargo-deny
  fi
}

# A copy that the test user can read.
get_pi() {
  get_extension_packages
  if [[ ! $tools/pi/node_modules/.package-lock.json -nt extension/package-lock.json ]]; then
    rm -rf "$tools/pi"
    mkdir "$tools/pi"
    cp -r extension/node_modules "$tools/pi"
  fi
}

# Gets a program that pip has as a single binary. Arguments: its name, and optionally a version.
get_from_pip() {
  [[ -x $tools/bin/$1 ]] && return
  install_packages python3-pip
  python3 -m pip install --quiet --upgrade --target "$tools/$1" "$1${2:+==$2}"
  install -D -t "$tools/bin" "$tools/$1/bin/$1"
}

# A virtual environment with the Python package, its extras, mypy and pytest.
get_python_tools() {
  local requirements=sdk/python/requirements-dev.txt pip
  install_packages python3
  get_from_pip uv
  pip=(uv pip install --quiet --link-mode copy --compile-bytecode --python "$tools/python")
  if ! cmp -s "$requirements" "$tools/python/requirements.txt"; then
    say "Getting the Python package's tools"
    uv venv --quiet --clear --python /usr/bin/python3 "$tools/python"
    "${pip[@]}" --requirement "$requirements"
    cp "$requirements" "$tools/python/requirements.txt"
  fi
  "${pip[@]}" --no-deps --no-build-isolation --reinstall ./sdk/python
}

get_recipe_tools() {
  install_packages sudo zip dpkg-dev python3-pip python3-venv pipx golang-go maven libmaven-compiler-plugin-java \
    junit5 default-jdk-headless cmake pre-commit postgresql chromium fontconfig dbus
  get_from_pip uv
  local package
  for package in pnpm@10 yarn@1 bun@1 husky@9; do
    [[ -x $tools/node/bin/${package%@*} ]] || npm install --silent --global --prefix "$tools/node" "$package"
  done
}

# Takes one program out of a package, which if installed would start a service.
get_server() {
  command -v "${2##*/}" >/dev/null && return
  local work
  work=$(mktemp -d)
  (cd "$work" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$1" && dpkg-deb --extract ./*.deb unpacked)
  install -D -t "$tools/bin" "$work/unpacked/$2"
  rm -rf "$work"
}

get_images() {
  install_packages umoci skopeo busybox-static mksh musl-tools
  get_server docker-registry usr/bin/docker-registry
  local work
  work=$(mktemp -d)
  (cd "$work" && "$repository/tests/images/make")
  rm -rf "$tools/images/layout"
  mkdir -p "$tools/images"
  chmod -R a+rX "$work/layout"
  mv "$work/layout" "$tools/images"
  rm -rf "$work"
}

get_debian_root() {
  [[ -e $tools/images/debian.tar ]] && return
  install_packages mmdebstrap debian-archive-keyring
  say "Making a Debian root"
  mmdebstrap --quiet --variant=essential --include=attr,libcap2-bin,passwd --format=tar bookworm "$tools/images/partial"
  mv "$tools/images/partial" "$tools/images/debian.tar"
}

# Gets an image with Docker, Compose and Podman, one with a database, and the Docker of the host's release. The daemons in
# them must only ever run inside a VM.
get_container_tools() {
  local folder=$tools/containers
  [[ -e $folder/complete ]] && return
  install_packages mmdebstrap debian-archive-keyring umoci iptables python3-pip
  say "Making the images for the tests of containers"
  rm -rf "$folder"
  mkdir -p "$folder/host/bin"
  (cd "$folder" && "$repository/tests/containers/make")
  chmod -R a+rX "$folder"
  touch "$folder/complete"
}

# Gets Kubernetes, and the images of the test cluster's node and of its pods. The kubelet and containerd must only ever run
# inside the rig.
get_cluster_tools() {
  local folder=$tools/kubernetes
  install_packages mmdebstrap debian-archive-keyring umoci busybox-static
  if [[ ! -e $folder/complete ]]; then
    command -v micromamba >/dev/null || fail "micromamba is missing; the tests get Kubernetes and etcd with it"
    say "Getting Kubernetes, and making the node's image"
    rm -rf "$folder"
    micromamba create -q -y -p "$folder/programs" -c conda-forge kubernetes-{server,node,client}=1.34 etcd >/dev/null
    (cd "$folder" && "$repository/tests/kubernetes/make-node" "$folder/programs/bin/kubelet")
    touch "$folder/complete"
  fi
  say "Building the pods' image"
  rm -rf "$folder/pod"
  deploy/kubernetes/build-image --packages git "$(scripts/release "$tools")" "$folder/pod" >/dev/null
  tar -cf "$folder/vmtool.tar" -C "$folder/pod" .
  chmod -R a+rX "$folder"
}

# Unpacks the QEMU of a Debian release, such as trixie, into $tools/qemu-RELEASE.
get_qemu() {
  [[ -e $tools/qemu-$1 ]] && return
  install_packages debian-archive-keyring
  say "Getting the QEMU of Debian $1"
  unpack_qemu "$1" "$tools/qemu-$1"
}

# The rig needs QEMU 10 or later. It takes Debian 13's, unless the host's own will do.
get_rig() {
  install_packages kmod
  [[ $(qemu-system-x86_64 --version) =~ version\ [1-9][0-9]\. ]] || get_qemu trixie
}

# Gives root's test user an account and a copy of root's Rust.
prepare_test_user() {
  mkdir -p "$bed"/{home,cache,cache-{tuned,oldest,newest}}
  [[ -n $test_user ]] || return 0
  id "$test_user" &>/dev/null || useradd --system --home-dir "$bed/home" "$test_user"
  chown "$test_user:" "$bed"/{home,cache,cache-{tuned,oldest,newest}}
  local sysroot
  sysroot=$(rustc --print sysroot)
  if ! cmp -s "$sysroot/bin/rustc" "$tools/rustup/toolchains/${sysroot##*/}/bin/rustc"; then
    rm -rf "$tools/rustup" "$tools/cargo"
    mkdir -p "$tools/rustup/toolchains/${sysroot##*/}" "$tools/cargo/bin"
    cp -r "$sysroot"/{bin,lib} "$tools/rustup/toolchains/${sysroot##*/}"
    printf 'version = "12"\ndefault_toolchain = "%s"\n' "${sysroot##*/}" >"$tools/rustup/settings.toml"
    cp "$(command -v rustup)" "$tools/cargo/bin/rustup"
    ln -s rustup "$tools/cargo/bin/cargo"
    ln -s rustup "$tools/cargo/bin/rustc"
  fi
  # rustup and cargo make folders of their own there.
  chown "$test_user:" "$tools"/{rustup,cargo}
}

# Replaces the staged copy of the binary and of the tests' data.
stage_sources() {
  rm -rf "$stage"
  mkdir -p "$stage/bin"
  cp "$vmtool" "$stage/bin/vmtool"
  tar -c --exclude=node_modules deploy docs extension sdk tests | tar -x --no-same-owner -C "$stage"
}

# Runs a command, which may start with variables to set, as the ordinary user and with a clean environment.
as_user() {
  local switch=() rust=("RUSTUP_HOME=${RUSTUP_HOME:-$HOME/.rustup}" "CARGO_HOME=${CARGO_HOME:-$HOME/.cargo}") cargo
  cargo=$(command -v cargo)
  if [[ -n $test_user ]]; then
    switch=(setpriv --reuid="$test_user" --regid="$test_user" --clear-groups)
    rust=("RUSTUP_HOME=$tools/rustup" "CARGO_HOME=$tools/cargo")
    cargo=$tools/cargo/bin/cargo
  fi
  # A background job ignores SIGINT, and so would the programs that the tests send it to.
  (cd "$stage" && "${switch[@]}" env --default-signal -i "${rust[@]}" HOME="$bed/home" LANG=C.UTF-8 XDG_CACHE_HOME="$bed/cache" \
    PATH="$tools/node/bin:$tools/bin:$tools/pi/node_modules/.bin:${cargo%/*}:/usr/local/bin:/usr/bin:/bin" \
    VMTOOL_BIN="$stage/bin/vmtool" VMTOOL_TEST_SOURCE="$stage" VMTOOL_TEST_CACHE="$bed/cache" \
    VMTOOL_TEST_BACKEND=qemu VMTOOL_TEST_IMAGES="$tools/images" VMTOOL_TEST_RIG_PATH="$tools/qemu-trixie/bin" \
    PI_BIN="$tools/pi/node_modules/.bin/pi" "$@")
}

# Builds the tuned kernel, unless its inputs are unchanged, into the cache that is kept for it.
get_tuned_kernel() {
  build_tuned_kernel "$tools/tuned.bzImage"
  as_user install -C -D "$tools/tuned.bzImage" "$bed/cache-tuned/vmtool/kernel/tuned.bzImage"
}

# Runs a command as the test user: in the rig, if it has the argument --rig.
as_user_or_in_rig() {
  local rig=()
  if [[ " $* " == *" --rig "* ]]; then
    get_rig
    # The test user's home is read-only in there.
    rig=("$stage/tests/rig/run" "$bed" env HOME=/var/tmp)
  fi
  as_user "${rig[@]}" "$@"
}
