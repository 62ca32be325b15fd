# shellcheck shell=bash
# Takes programs and kernels from any release of Debian, without installing them and without root.

# Prints the address of the Debian archive that this host uses. Any other system must name one in DEBIAN_MIRROR.
debian_mirror() {
  # shellcheck disable=SC2016 # apt expands it
  local mirror=${DEBIAN_MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)}
  [[ -n $mirror ]] || fail "apt knows no Debian archive; run 'apt-get update', or set DEBIAN_MIRROR to the address of one"
  echo "$mirror"
}

# Fetches the package index of a suite into a folder. apt then takes `-c FOLDER/apt.conf` to use that index alone, as if
# no package were installed. Arguments: the folder and the suite.
fetch_debian_index() {
  local mirror
  mirror=$(debian_mirror) || exit
  mkdir -p "$1"/{lists,archives}/partial
  echo "deb [arch=amd64 signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $2 main" >"$1/sources.list"
  cat >"$1/apt.conf" <<TEXT
#clear APT::Update;
#clear APT::Default-Release;
#clear Acquire::IndexTargets::deb::DEP-11;
Acquire::Languages "none";
Acquire::GzipIndexes "false";
APT::Install-Recommends "false";
APT::Sandbox::User "$(id -un)";
Debug::NoLocking "true";
Dir::Etc { SourceList "$1/sources.list"; SourceParts "/dev/null"; Preferences "/dev/null"; PreferencesParts "/dev/null"; };
Dir::State { Lists "$1/lists"; status "/dev/null"; };
Dir::Cache "$1" { archives "archives"; pkgcache "pkgcache.bin"; srcpkgcache ""; };
TEXT
  apt-get -c "$1/apt.conf" -qq --error-on=any update
}

# Unpacks the packages in a folder into another.
unpack_packages() {
  mkdir -p "$2"
  find "$1" -maxdepth 1 -name '*.deb' -print0 | xargs -0 -P "$(nproc)" -I{} dpkg-deb --extract {} "$2"
}

# Puts a suite's QEMU in a folder, with the C library and the other libraries that it was built for. They lie where
# vmtool's Landlock rules let a QEMU in FOLDER/bin read. Arguments: the suite and the folder.
unpack_qemu() {
  local work=$2.partial program=qemu-system-x86_64
  rm -rf "$work"
  fetch_debian_index "$work" "$1"
  apt-get -c "$work/apt.conf" -qq -y --download-only install qemu-system-x86 >/dev/null
  unpack_packages "$work/archives" "$work/tree"

  local prefix=$work/prefix libraries=$work/tree/usr/lib/x86_64-linux-gnu:$work/tree/lib/x86_64-linux-gnu loader
  loader=$(find "$work/tree" -type f -name ld-linux-x86-64.so.2)
  mkdir -p "$prefix"/{bin,lib/{loader,modules},share/qemu}
  "$loader" --library-path "$libraries" --list "$work/tree/usr/bin/$program" | awk '$2 == "=>" {print $3}' |
    xargs cp -t "$prefix/lib"
  cp "$work/tree/usr/bin/$program" "$prefix/lib"
  # A process is named after the file that was executed.
  cp "$loader" "$prefix/lib/loader/$program"
  find "$work/tree" -name accel-tcg-x86_64.so -exec cp -t "$prefix/lib/modules" {} +
  find "$work"/tree/usr/share/{qemu,seabios} -maxdepth 1 -type f \( -name '*.bin' -o -name '*.rom' \) \
    -exec cp -t "$prefix/share/qemu" {} +
  cat >"$prefix/bin/$program" <<TEXT
#!/bin/sh
prefix=$(printf %q "$2")
export QEMU_MODULE_DIR="\$prefix/lib/modules"
exec "\$prefix/lib/loader/$program" --library-path "\$prefix/lib" "\$prefix/lib/$program" -L "\$prefix/share/qemu" "\$@"
TEXT
  chmod -R a+rX "$prefix"
  chmod a+x "$prefix/bin/$program"
  mv -T "$prefix" "$2"
  rm -rf "$work"
}

# Prints the kernels for virtual machines in the index in a folder, a line each with the release and that folder. The
# size tells the packages that hold the modules from those that only depend on others.
list_cloud_kernels() {
  awk -v folder="$1" '$1 == "Package:" { name = $2 }
    $1 == "Installed-Size:" && $2 > 10000 && name ~ /^linux-(image|modules)-[0-9].*-cloud-amd64$/ {
      sub(/^linux-[a-z]*-/, "", name); print name, folder
    }' "$1"/lists/*_Packages
}

# Unpacks the oldest and the newest kernel that any suite offers, as FOLDER/oldest and FOLDER/newest. Kernels that are
# older than 5.15 are left out, since vmtool refuses them. Argument: the folder.
unpack_debian_kernels() {
  local work=$1/partial suite offered age release index
  rm -rf "$work"
  for suite in oldstable stable unstable experimental; do fetch_debian_index "$work/$suite" "$suite"; done
  # The archive has this suite only for some years after each release.
  fetch_debian_index "$work/oldoldstable" oldoldstable || rm -rf "$work/oldoldstable"
  offered=$({ echo 5.15 && for index in "$work"/*; do list_cloud_kernels "$index"; done; } | sort -V | sed '0,/^5\.15$/d')
  [[ -n $offered ]] || fail "found no kernel in Debian's archive"
  for age in oldest:1 newest:\$; do
    read -r release index < <(sed -n "${age#*:}p" <<<"$offered")
    age=${age%:*}
    [[ -e $1/$age/$release ]] && continue
    apt-cache -c "$index/apt.conf" pkgnames linux- | grep -xF "$(printf '%s\n' linux-{image,binary,modules}-"$release")" |
      (cd "$index/archives" && xargs apt-get -c "$index/apt.conf" -qq download)
    rm -rf "${1:?}/$age"
    unpack_packages "$index/archives" "$1/$age"
    rm "$index"/archives/*.deb
    touch "$1/$age/$release"
  done
  rm -rf "$work"
}
