//! The tables of what is shared. Each list is split at white space, and `*` stands for any text within one name.

/// The system's trees, below `/`.
pub(super) const SYSTEM_TREES: &str = "usr opt bin sbin lib lib32 lib64 libx32 libexec nix/store gnu/store";

/// What compilers and runtimes need of `/etc`.
pub(super) const ETC: &str = "
    alternatives ld.so.cache ld.so.conf ld.so.conf.d ld-musl-*.path
    ssl/certs ssl/cert.pem ssl/ca-bundle.pem ssl/openssl.cnf ca-certificates/extracted crypto-policies
    pki/tls/certs pki/tls/cert.pem pki/tls/openssl.cnf pki/ca-trust/extracted pki/java
    os-release lsb-release debian_version alpine-release redhat-release
    localtime timezone locale.alias terminfo fonts magic mime.types protocols services rpc
    java java-* maven/m2.conf maven/logging python3* perl php php.d
    R/Renviron R/ldpaths R/Makeconf clang ImageMagick-*";

/// Folders that hold far more than tools: never shared whole, and never an install prefix.
pub(super) const BROAD_FOLDERS: &str = "
    /usr /usr/local /opt /home /root /tmp /var /var/lib /var/tmp /run /mnt /media /srv
    ~/.cache ~/.config ~/.local/share ~/.local/state";

/// Trees in which no toolchain lies, whatever a link or a variable says.
pub(super) const PRIVATE_TREES: &str = "
    /etc /dev /sys /run/secrets ~/.ssh ~/.gnupg ~/.aws ~/.azure ~/.kube ~/.docker ~/.password-store
    ~/.config/gh ~/.config/gcloud ~/.local/share/keyrings";

/// Programs that are followed from `PATH` to their install prefix, since they are often linked from elsewhere.
pub(super) const LINKED_PROGRAMS: &str = "node python python3 ruby java go rustc gcc clang zig";

/// Variables that name an install prefix.
pub(super) const PREFIX_VARIABLES: &str = "$JAVA_HOME $GOROOT $VIRTUAL_ENV $CONDA_PREFIX";

/// What is left out of a version manager's install that no layout describes.
pub(super) const SETTINGS: &str = ".* etc conf config *.conf *.toml *rc *credential* auth.json settings.*";

/// A toolchain that lives at a known place.
pub(super) struct Kit {
    pub name: &'static str,
    /// Where it may be, best first. Each starts with `~` or `$VARIABLE`.
    pub roots: &'static str,
    /// It is in use if `PATH` leads into it, or holds one of these programs or `~/` folders.
    pub signs: &'static str,
    /// What is shared of the root.
    pub parts: &'static str,
    /// Its installed versions, each of which is shared by its [`Layout`].
    pub installs: &'static str,
    /// Small files that record addresses. If one holds a credential, nothing of the kit is shared.
    pub address_files: &'static str,
}

const fn kit(name: &'static str, roots: &'static str, parts: &'static str) -> Kit {
    Kit { name, roots, signs: "", parts, installs: "", address_files: "" }
}

impl Kit {
    const fn signs(self, signs: &'static str) -> Self {
        Self { signs, ..self }
    }

    const fn installs(self, installs: &'static str) -> Self {
        Self { installs, ..self }
    }

    const fn address_files(self, address_files: &'static str) -> Self {
        Self { address_files, ..self }
    }
}

pub(super) const KITS: &[Kit] = &[
    kit("cargo", "$CARGO_HOME ~/.cargo", "bin env").signs("cargo"),
    kit("cargo", "$CARGO_HOME/registry ~/.cargo/registry", "index cache src")
        .signs("cargo")
        .address_files("index/*/config.json index/*/.git/config index/*/.git/FETCH_HEAD"),
    kit("rustup", "$RUSTUP_HOME ~/.rustup", "toolchains settings.toml").signs("rustup"),
    kit("nvm", "$NVM_DIR ~/.nvm ~/.config/nvm", "nvm.sh nvm-exec alias").installs("versions/node/*"),
    kit("fnm", "$FNM_DIR $XDG_DATA_HOME/fnm ~/.local/share/fnm ~/.fnm", "fnm aliases")
        .installs("node-versions/*/installation"),
    kit("volta", "$VOLTA_HOME ~/.volta", "bin tools/user tools/shared layout.v*").installs("tools/image/*/*"),
    kit("pnpm", "$PNPM_HOME ~/.local/share/pnpm", "bin pnpm pnpx global .tools").installs("nodejs/*"),
    kit("yarn", "~/.yarn", "bin lib package.json"),
    kit("bun", "$BUN_INSTALL ~/.bun", "bin install/global/node_modules"),
    kit("deno", "$DENO_INSTALL ~/.deno", "bin"),
    kit("pyenv", "$PYENV_ROOT ~/.pyenv", "bin libexec shims plugins pyenv.d version").installs("versions/*"),
    kit("uv", "$UV_PYTHON_INSTALL_DIR $XDG_DATA_HOME/uv/python ~/.local/share/uv/python", "")
        .signs("uv ~/.local/bin")
        .installs("*"),
    kit("uv", "$UV_TOOL_DIR $XDG_DATA_HOME/uv/tools ~/.local/share/uv/tools", "")
        .signs("uv ~/.local/bin")
        .installs("*"),
    kit("pipx", "$PIPX_HOME ~/.local/pipx $XDG_DATA_HOME/pipx ~/.local/share/pipx", "")
        .signs("pipx ~/.local/bin")
        .installs("shared venvs/*"),
    kit("local", "~/.local", "bin lib/python3* lib/node_modules"),
    kit("pixi", "$PIXI_HOME ~/.pixi", "bin").installs("envs/*"),
    kit("rbenv", "$RBENV_ROOT ~/.rbenv", "bin libexec shims rbenv.d version").installs("versions/*"),
    kit(
        "asdf",
        "$ASDF_DATA_DIR $ASDF_DIR ~/.asdf",
        "bin lib libexec shims asdf.sh version.txt plugins/*/bin plugins/*/lib",
    )
    .installs("installs/*/*"),
    kit("mise", "$MISE_DATA_DIR $XDG_DATA_HOME/mise ~/.local/share/mise", "bin shims").installs("installs/*/*"),
    kit("go", "$GOPATH ~/go", "bin pkg/mod/cache/download").signs("go"),
    kit("sdkman", "$SDKMAN_DIR ~/.sdkman", "bin src").installs("candidates/*/*"),
    kit("ghcup", "$GHCUP_INSTALL_BASE_PREFIX/.ghcup ~/.ghcup", "bin ghc hls"),
    kit("cabal", "$CABAL_DIR ~/.cabal", "bin store"),
    kit("elan", "$ELAN_HOME ~/.elan", "bin toolchains settings.toml"),
];

/// An install prefix that is known by its contents, wherever it lies.
pub(super) struct Layout {
    pub name: &'static str,
    /// One of these must exist.
    pub markers: &'static str,
    /// What is shared of it.
    pub parts: &'static str,
}

const fn layout(name: &'static str, markers: &'static str, parts: &'static str) -> Layout {
    Layout { name, markers, parts }
}

const UNIX_PREFIX: &str = "bin include lib lib64 libexec share";

/// The first match counts, so prefixes that can hold many languages come first.
pub(super) const LAYOUTS: &[Layout] = &[
    // Not `conda-meta` or `etc/conda`: they record channel addresses and the environment's variables.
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
