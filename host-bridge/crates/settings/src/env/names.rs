//! Classifies environment variables by their names. Every rule ignores case.

use std::sync::LazyLock;

use vmtool_base::names::wildcard_matches;

/// The variables of model providers (all that Pi knows), clouds and secret stores.
const PROVIDERS: &str = "
    AI_GATEWAY_* ANTHROPIC_* ANT_LING_* BASETEN_* CEREBRAS_* CLAUDE_* COHERE_* COPILOT_* DASHSCOPE_* DEEPSEEK_*
    FIREWORKS_* GEMINI_* GROQ_* HF_* HUGGINGFACE_* HUGGING_FACE_* KIMI_* LLAMA_API_* LLAMA_BASE_URL META_API_*
    MINIMAX_* MISTRAL_* MOONSHOT_* NVIDIA_API_* OPENAI_* OPENCODE_* OPENROUTER_* PERPLEXITY_* PI_RADIUS_* QWEN_*
    RADIUS_* REPLICATE_* TOGETHER_* TYPESAFE_* VERTEX_* XAI_* XIAOMI_* ZAI_*
    ALIBABA_CLOUD_* ALICLOUD_* ARM_CLIENT_* ARM_SUBSCRIPTION_* ARM_TENANT_* AWS_* AZURE_* CLOUDFLARE_* CLOUDSDK_*
    DIGITALOCEAN_* GCLOUD_* GCP_* GOOGLE_* HCLOUD_* HEROKU_* DOPPLER_* VAULT_*";

/// Variables that refer to sockets, sessions, proxies and folders that the guest does not have.
const HOST_ONLY: &str = "
    _ PWD OLDPWD SHLVL TMPDIR TMP TEMP TEMPDIR XDG_* VMTOOL_* HOSTNAME MAIL LD_PRELOAD LD_AUDIT SUDO_*
    SSH_* *_SOCK *ASKPASS* GPG_AGENT_INFO GPG_TTY GNUPGHOME GNOME_* KRB5CCNAME
    GIT_CONFIG_GLOBAL GIT_CONFIG_SYSTEM DOCKER_HOST DOCKER_CONTEXT DOCKER_CONFIG DOCKER_CERT_PATH
    DOCKER_TLS DOCKER_TLS_VERIFY TESTCONTAINERS_DOCKER_SOCKET_OVERRIDE TESTCONTAINERS_HOST_OVERRIDE CONTAINER_HOST KUBECONFIG
    *HTTP_PROXY *HTTPS_PROXY FTP_PROXY ALL_PROXY SOCKS_PROXY RSYNC_PROXY *NO_PROXY NPM_CONFIG_PROXY NPM_CONFIG_NOPROXY
    DISPLAY WAYLAND_* XAUTHORITY ICEAUTHORITY WINDOWID SESSION_MANAGER DESKTOP_* DBUS_* PULSE_* SWAYSOCK I3SOCK BROWSER
    TMUX TMUX_* STY ZELLIJ* KITTY_* WEZTERM_* ALACRITTY_* KONSOLE_* VSCODE_* NVIM NVIM_LISTEN_ADDRESS WSL_* WSLENV
    NOTIFY_SOCKET JOURNAL_STREAM INVOCATION_ID LISTEN_FDS LISTEN_PID SYSTEMD_EXEC_PID NODE_CHANNEL_FD CARGO_MAKEFLAGS";

/// The base variables, which pass in allowlist mode without being listed.
const BASE: &str = "
    PATH HOME USER LOGNAME SHELL LANG LANGUAGE LC_* TERM COLORTERM NO_COLOR TZ
    AI_AGENT PI_CODING_AGENT PI_SESSION_ID PI_SESSION_FILE PI_PROVIDER PI_MODEL PI_REASONING_LEVEL
    CARGO_HOME RUSTUP_HOME RUSTUP_TOOLCHAIN NVM_DIR FNM_DIR VOLTA_HOME PNPM_HOME BUN_INSTALL DENO_INSTALL PYENV_ROOT
    VIRTUAL_ENV CONDA_PREFIX RBENV_ROOT ASDF_DIR ASDF_DATA_DIR MISE_DATA_DIR GOROOT GOPATH JAVA_HOME SDKMAN_DIR";

/// Variables that hold the addresses of package registries. They pass without the credentials in those addresses.
const REGISTRIES: &str = "
    *NPM_CONFIG_*REGISTRY YARN_REGISTRY YARN_NPM_REGISTRY_SERVER BUN_CONFIG_REGISTRY COREPACK_NPM_REGISTRY
    PIP_*INDEX_URL PIP_FIND_LINKS UV_*INDEX_URL UV_*INDEX UV_FIND_LINKS CARGO_REGISTRIES_*_INDEX GOPROXY";

/// A name marks a secret if one of its words matches one of these patterns.
const SECRET_WORDS: &str = "
    *KEY *KEYS *APIKEY* *ACCESSKEY* *PRIVATEKEY* *KEYFILE *TOKEN* *SECRET* *CREDENTIAL* *CREDS CRED
    *PASSWORD* *PASSWD* *PASSPHRASE* *PASSCODE* *PASS *PASSFILE *PWD PW
    AUTH OAUTH *AUTHORIZATION BEARER COOKIE COOKIES DSN JWT MNEMONIC PAT WEBHOOK";

/// Ordinary words that [`SECRET_WORDS`] would match by accident.
const ORDINARY_WORDS: &str = "
    *MONKEY *MONKEYS DONKEY HOCKEY HOTKEY HOTKEYS JOCKEY TURKEY TURNKEY VALKEY WHISKEY
    *TOKENIZE *TOKENIZER *TOKENIZERS *TOKENIZATION *TOKENISER TIKTOKEN
    SECRETARY BYPASS COMPASS MULTIPASS *ASKPASS OLDPWD";

/// The names of secrets that contain none of the [`SECRET_WORDS`].
const SECRET_NAMES: &str = "BW_SESSION OP_SESSION_* *CONNECTION_STRING OTEL_*_HEADERS";

/// A set of wildcard patterns that ignores case.
#[derive(Clone, Debug)]
pub(super) struct Patterns(Vec<Pattern>);

#[derive(Clone, Debug)]
struct Pattern {
    text: String,
    /// The letters in `text`, as a bit mask. A name that lacks one of them cannot match. This rules out nearly every
    /// name in one step, which matters because hundreds of patterns are tried for each command.
    letters: u32,
}

impl Patterns {
    pub fn new<'a>(patterns: impl IntoIterator<Item = &'a str>) -> Self {
        let texts = patterns.into_iter().map(str::to_ascii_uppercase);
        Self(texts.map(|text| Pattern { letters: letters_in(&text), text }).collect())
    }

    /// Whether any of the patterns matches `name`.
    pub fn matches(&self, name: &str) -> bool {
        let name = name.to_ascii_uppercase();
        let absent_letters = !letters_in(&name);
        self.0.iter().any(|pattern| pattern.letters & absent_letters == 0 && wildcard_matches(&pattern.text, &name))
    }
}

/// Returns a mask with one bit for each capital letter that occurs in `text`.
fn letters_in(text: &str) -> u32 {
    text.bytes().filter(u8::is_ascii_uppercase).fold(0, |letters, letter| letters | 1 << (letter - b'A'))
}

/// The lists above, compiled.
struct Tables {
    providers: Patterns,
    host_only: Patterns,
    base: Patterns,
    registries: Patterns,
    secret_words: Patterns,
    ordinary_words: Patterns,
    secret_names: Patterns,
}

static TABLES: LazyLock<Tables> = LazyLock::new(|| {
    let patterns = |table: &str| Patterns::new(table.split_ascii_whitespace());
    Tables {
        providers: patterns(PROVIDERS),
        host_only: patterns(HOST_ONLY),
        base: patterns(BASE),
        registries: patterns(REGISTRIES),
        secret_words: patterns(SECRET_WORDS),
        ordinary_words: patterns(ORDINARY_WORDS),
        secret_names: patterns(SECRET_NAMES),
    }
});

pub(super) fn is_provider(name: &str) -> bool {
    TABLES.providers.matches(name)
}

pub(super) fn is_host_only(name: &str) -> bool {
    TABLES.host_only.matches(name)
}

pub(super) fn is_base(name: &str) -> bool {
    TABLES.base.matches(name)
}

/// Whether the variable `name` holds the addresses of package registries.
pub fn is_registry_variable(name: &str) -> bool {
    TABLES.registries.matches(name)
}

/// Whether `name` marks its variable as a secret.
pub(super) fn is_secret(name: &str) -> bool {
    // The name is tried both as it is and split at camel case. With the split form alone, `API_kEy` would pass.
    let with_underscores = split_camel_case(name);
    name != "PWD"
        && (TABLES.secret_names.matches(name)
            || has_secret_word(name)
            || (with_underscores != name && has_secret_word(&with_underscores)))
}

fn has_secret_word(name: &str) -> bool {
    name.split(|c: char| !c.is_ascii_alphabetic())
        .any(|word| TABLES.secret_words.matches(word) && !TABLES.ordinary_words.matches(word))
}

/// Turns `myKeyId` into `my_Key_Id`.
fn split_camel_case(name: &str) -> String {
    let mut split = String::with_capacity(name.len());
    for c in name.chars() {
        if c.is_ascii_uppercase() && split.ends_with(|previous: char| previous.is_ascii_lowercase()) {
            split.push('_');
        }
        split.push(c);
    }
    split
}
