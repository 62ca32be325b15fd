//! The lists of what is shared with the guest. Each list is split at white space, and `*` stands for any text within
//! one path component.

/// The system's trees, below `/`.
pub(super) const SYSTEM_TREES: &str = "usr opt bin sbin lib lib32 lib64 libx32 libexec nix/store gnu/store";

/// The parts of `/etc` that compilers and runtimes need. They are shared even if no package database vouches for them,
/// which it cannot for a generated file.
pub(super) const ETC: &str = "
    alternatives ld.so.cache ld.so.conf ld.so.conf.d ld-musl-*.path
    ssl/certs ssl/cert.pem ssl/ca-bundle.pem ssl/openssl.cnf ca-certificates/extracted crypto-policies
    pki/tls/certs pki/tls/cert.pem pki/tls/openssl.cnf pki/ca-trust/extracted pki/java
    os-release lsb-release debian_version alpine-release redhat-release
    localtime timezone locale.alias terminfo fonts magic mime.types protocols services rpc
    java* .java maven/m2.conf maven/logging python3* perl php php.d
    R/Renviron R/ldpaths R/Makeconf clang ImageMagick-*
    ca-certificates.conf locale.gen default/locale mailcap shells inputrc papersize texmf xml sgml login.defs
    apt/trusted.gpg apt/trusted.gpg.d/*.gpg apt/trusted.gpg.d/*.asc apt/keyrings/*.gpg apt/keyrings/*.asc apt/preferences.d";

/// The parts of `/var` in which packages keep what they generate from their own files.
pub(super) const VAR: &str = "
    cache/fontconfig lib/ca-certificates lib/texmf lib/gems lib/ghc lib/aspell lib/ispell lib/dictionaries-common
    lib/xml-core lib/sgml-base lib/mecab";

/// Folders that hold far more than tools. They are never shared whole, and never treated as an install prefix.
pub(super) const BROAD_FOLDERS: &str = "
    /usr /usr/local /opt /home /root /tmp /var /var/lib /var/tmp /run /mnt /media /srv
    ~/.cache ~/.config ~/.local/share ~/.local/state";

/// Trees that are never taken for a toolchain, even if a symlink or a variable points into them.
pub(super) const PRIVATE_TREES: &str = "
    /etc /dev /sys /run/secrets ~/.ssh ~/.gnupg ~/.aws ~/.azure ~/.kube ~/.docker ~/.password-store
    ~/.config/gh ~/.config/gcloud ~/.local/share/keyrings";

/// Programs that are often symlinks on `PATH`. Each is followed to find its install prefix.
pub(super) const LINKED_PROGRAMS: &str = "node python python3 ruby java go rustc gcc clang zig";

/// Variables that name an install prefix.
pub(super) const PREFIX_VARIABLES: &str = "$JAVA_HOME $GOROOT $VIRTUAL_ENV $CONDA_PREFIX";

/// The files that are left out of a version manager's install if no [`PrefixLayout`] describes it, because they may
/// hold credentials.
pub(super) const SETTINGS_FILES: &str = ".* etc conf config *.conf *.toml *rc *credential* auth.json settings.*";

/// A toolchain or version manager that is installed at a well-known location.
pub(super) struct KnownToolchain {
    pub name: &'static str,
    /// Its possible root folders, the most likely first. Each starts with `~` or `$VARIABLE`.
    pub roots: &'static str,
    /// Programs and `~/` folders whose presence on `PATH` shows that the first root that exists is in use. Any root is
    /// also in use if `PATH` leads into it.
    pub indicators: &'static str,
    /// The paths within the root that are shared.
    pub parts: &'static str,
    /// The paths of its installed versions within the root. The [`PrefixLayout`] of each decides which parts are
    /// shared.
    pub installs: &'static str,
}

const fn known(name: &'static str, roots: &'static str, parts: &'static str) -> KnownToolchain {
    KnownToolchain { name, roots, indicators: "", parts, installs: "" }
}

impl KnownToolchain {
    const fn indicators(self, indicators: &'static str) -> Self {
        Self { indicators, ..self }
    }

    const fn installs(self, installs: &'static str) -> Self {
        Self { installs, ..self }
    }
}

pub(super) const KNOWN_TOOLCHAINS: &[KnownToolchain] = &[
    known("cargo", "$CARGO_HOME ~/.cargo", "bin env").indicators("cargo"),
    known("rustup", "$RUSTUP_HOME ~/.rustup", "toolchains settings.toml").indicators("rustup"),
    known("nvm", "$NVM_DIR ~/.nvm ~/.config/nvm", "nvm.sh nvm-exec alias").installs("versions/node/*"),
    known("fnm", "$FNM_DIR $XDG_DATA_HOME/fnm ~/.local/share/fnm ~/.fnm", "fnm aliases")
        .installs("node-versions/*/installation"),
    known("volta", "$VOLTA_HOME ~/.volta", "bin tools/user tools/shared layout.v*").installs("tools/image/*/*"),
    known("pnpm", "$PNPM_HOME ~/.local/share/pnpm", "bin pnpm pnpx global .tools").installs("nodejs/*"),
    known("yarn", "~/.yarn", "bin lib package.json"),
    known("bun", "$BUN_INSTALL ~/.bun", "bin install/global/node_modules"),
    known("deno", "$DENO_INSTALL ~/.deno", "bin"),
    known("pyenv", "$PYENV_ROOT ~/.pyenv", "bin libexec shims plugins pyenv.d version").installs("versions/*"),
    known("uv", "$UV_PYTHON_INSTALL_DIR $XDG_DATA_HOME/uv/python ~/.local/share/uv/python", "")
        .indicators("uv ~/.local/bin")
        .installs("*"),
    known("uv", "$UV_TOOL_DIR $XDG_DATA_HOME/uv/tools ~/.local/share/uv/tools", "")
        .indicators("uv ~/.local/bin")
        .installs("*"),
    known("pipx", "$PIPX_HOME ~/.local/pipx $XDG_DATA_HOME/pipx ~/.local/share/pipx", "")
        .indicators("pipx ~/.local/bin")
        .installs("shared venvs/*"),
    known("local", "~/.local", "bin lib/python3* lib/node_modules"),
    known("pixi", "$PIXI_HOME ~/.pixi", "bin").installs("envs/*"),
    known("rbenv", "$RBENV_ROOT ~/.rbenv", "bin libexec shims rbenv.d version").installs("versions/*"),
    known(
        "asdf",
        "$ASDF_DATA_DIR $ASDF_DIR ~/.asdf",
        "bin lib libexec shims asdf.sh version.txt plugins/*/bin plugins/*/lib",
    )
    .installs("installs/*/*"),
    known("mise", "$MISE_DATA_DIR $XDG_DATA_HOME/mise ~/.local/share/mise", "bin shims").installs("installs/*/*"),
    known("go", "$GOPATH ~/go", "bin").indicators("go"),
    known("sdkman", "$SDKMAN_DIR ~/.sdkman", "bin src").installs("candidates/*/*"),
    known("ghcup", "$GHCUP_INSTALL_BASE_PREFIX/.ghcup ~/.ghcup", "bin ghc hls"),
    known("cabal", "$CABAL_DIR ~/.cabal", "bin store"),
    known("elan", "$ELAN_HOME ~/.elan", "bin toolchains settings.toml"),
];

/// A kind of install prefix that is recognised by its contents, wherever it is.
pub(super) struct PrefixLayout {
    pub name: &'static str,
    /// The prefix has this layout if one of these paths exists in it.
    pub markers: &'static str,
    /// The paths within the prefix that are shared.
    pub parts: &'static str,
}

const fn layout(name: &'static str, markers: &'static str, parts: &'static str) -> PrefixLayout {
    PrefixLayout { name, markers, parts }
}

const UNIX_PREFIX: &str = "bin include lib lib64 libexec share";

/// The first layout that matches is used, so prefixes that can hold many languages come first.
pub(super) const PREFIX_LAYOUTS: &[PrefixLayout] = &[
    // `conda-meta` and `etc/conda` are not shared, because they record channel URLs and the environment's variables.
    layout(
        "conda",
        "conda-meta",
        "bin condabin sbin include lib lib64 libexec share go compiler_compat *-conda*-linux-gnu
         etc/profile.d etc/fonts ssl/cacert.pem ssl/cert.pem ssl/openssl.cnf",
    ),
    layout(
        "linuxbrew",
        "Cellar",
        "bin sbin include lib libexec share opt Cellar Homebrew/bin Homebrew/Library
         etc/ld.so.* etc/ca-certificates etc/openssl*/cert.pem etc/openssl*/openssl.cnf",
    ),
    layout("virtualenv", "pyvenv.cfg", "bin include lib lib64 share pyvenv.cfg"),
    layout("node", "include/node lib/node_modules", UNIX_PREFIX),
    layout("python", "include/python3* include/python2* include/pypy*", UNIX_PREFIX),
    layout("ruby", "lib/ruby", UNIX_PREFIX),
    layout("rust", "lib/rustlib", UNIX_PREFIX),
    layout("go", "src/runtime/proc.go", "bin api lib misc pkg src go.env VERSION"),
    layout(
        "jdk",
        "lib/jvm.cfg jre/lib/rt.jar",
        "bin include jmods jre lib release conf/security conf/logging.properties conf/jaxp.properties",
    ),
    layout("maven", "bin/m2.conf", "bin boot lib conf/logging"),
    layout("gradle", "lib/gradle-launcher-*", "bin lib"),
    layout("gcc", "lib/gcc", "bin include lib lib64 libexec share *-linux-* *-elf *-eabi"),
    layout("llvm", "lib/clang", UNIX_PREFIX),
    layout("cmake", "share/cmake-*", "bin share"),
    layout("zig", "lib/std/std.zig", "zig lib"),
    layout("dotnet", "host/fxr", "dotnet host packs sdk sdk-manifests shared templates"),
];
