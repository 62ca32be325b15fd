//! The rules for one connection of the guest's to the agent.

use crate::message::{Request, SignedData};
use crate::{KnownHost, PublicKey};

const GIT_NAMESPACE: &[u8] = b"git";
/// A session's id is the hash of its key exchange. A server also signs longer data, which must not pass for one.
const MAX_SESSION_ID_SIZE: usize = 64;

/// What the user has allowed.
#[derive(Debug, Clone, Default)]
pub struct Grants {
    /// The one key that may make git signatures.
    pub signing_key: Option<PublicKey>,
    /// The servers that the guest may log in to.
    pub logins: Vec<LoginGrant>,
}

/// The permission to log in to one server.
#[derive(Debug, Clone)]
pub struct LoginGrant {
    /// The only account that may be used, if the user has named one.
    pub user: Option<String>,
    /// The keys that prove a server to be this one.
    pub server: KnownHost,
}

/// What to do about a request that is not refused. Logins are named by their index in [`Grants::logins`].
#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    /// Reply with success.
    Acknowledge,
    /// Reply with failure. Clients expect that of some requests, so nobody needs to be told.
    Decline,
    /// List the keys that are of use on this connection.
    ListKeys {
        /// Whether the signing key is among them.
        includes_signing_key: bool,
        /// The logins whose keys are.
        logins: Vec<usize>,
    },
    /// Pass the request on. It is for a git signature with the signing key.
    SignForGit {
        /// The name of the hash function.
        hash: &'static str,
        /// The hash of the commit, the tag or the push certificate.
        digest: Vec<u8>,
    },
    /// Pass the request on, if `key` is one of the keys for one of `logins`.
    SignLogin {
        /// The key to sign with.
        key: PublicKey,
        /// The account. The guest has chosen this text, unless the grant names it.
        user: String,
        /// The grants that cover this server and account.
        logins: Vec<usize>,
        /// The guest's session binding, which an agent needs for a key that is limited to certain servers.
        binding: Vec<u8>,
    },
}

/// Why a request is refused. Any text in it is the guest's.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Refusal {
    /// It is not a message of the agent protocol.
    Malformed,
    /// It would add or remove a key.
    KeyChange,
    /// It is of another kind, such as locking the agent.
    OtherRequest,
    /// The agent is being forwarded to a server.
    Forwarding,
    /// The session binding is from a server that is not granted, or has a wrong signature.
    ServerNotGranted,
    /// The login is not for the session that this connection is bound to, or the connection is bound to none.
    UnboundLogin,
    /// The server is granted, but not this account.
    UserNotGranted(String),
    /// A signature for git is asked for, and none is allowed.
    SigningNotGranted,
    /// A signature for git is asked for with another key than the signing key.
    NotTheSigningKey,
    /// An `sshsig` signature is asked for in this namespace, which is not git's.
    Namespace(String),
    /// The data is neither that of an `sshsig` signature nor a login.
    UnknownData,
}

/// The state of one connection.
#[derive(Default)]
pub struct Filter(Binding);

/// What a connection's client has shown about its server.
#[derive(Default)]
enum Binding {
    #[default]
    None,
    Granted {
        message: Vec<u8>,
        host_key: Vec<u8>,
        session_id: Vec<u8>,
        logins: Vec<usize>,
    },
    /// Nothing more is signed on this connection, for this reason.
    Refused(Refusal),
}

impl Filter {
    /// Decides about the connection's next message, at the Unix time `now`.
    pub fn decide(&mut self, grants: &Grants, message: &[u8], now: u64) -> Result<Action, Refusal> {
        match Request::parse(message).map_err(|_| Refusal::Malformed)? {
            Request::ListKeys => Ok(match &self.0 {
                Binding::None => {
                    Action::ListKeys { includes_signing_key: true, logins: (0..grants.logins.len()).collect() }
                }
                Binding::Granted { logins, .. } => {
                    Action::ListKeys { includes_signing_key: false, logins: logins.clone() }
                }
                Binding::Refused(_) => Action::ListKeys { includes_signing_key: false, logins: Vec::new() },
            }),
            Request::BindSession { host_key, session_id, signature, is_forwarding } => {
                // A second binding can only come from a client on the server of the first.
                if is_forwarding || !matches!(self.0, Binding::None) {
                    return self.refuse_connection(Refusal::Forwarding);
                }
                let is_proven = |index: &usize| {
                    session_id.len() <= MAX_SESSION_ID_SIZE
                        && grants.logins[*index].server.has_signed(&host_key, &session_id, &signature, now)
                };
                let logins: Vec<_> = (0..grants.logins.len()).filter(is_proven).collect();
                if logins.is_empty() {
                    return self.refuse_connection(Refusal::ServerNotGranted);
                }
                self.0 = Binding::Granted { message: message.to_vec(), host_key, session_id, logins };
                Ok(Action::Acknowledge)
            }
            Request::Sign { key, data } => self.decide_signature(grants, &key, &data),
            Request::Query => Ok(Action::Decline),
            Request::ChangeKeys => Err(Refusal::KeyChange),
            Request::Other => Err(Refusal::OtherRequest),
        }
    }

    fn refuse_connection(&mut self, refusal: Refusal) -> Result<Action, Refusal> {
        self.0 = Binding::Refused(refusal.clone());
        Err(refusal)
    }

    fn decide_signature(&self, grants: &Grants, signer: &[u8], data: &[u8]) -> Result<Action, Refusal> {
        match (SignedData::parse(data).ok_or(Refusal::UnknownData)?, &self.0) {
            (_, Binding::Refused(refusal)) => Err(refusal.clone()),
            (SignedData::SshSig { .. }, Binding::Granted { .. }) => Err(Refusal::Forwarding),
            (SignedData::SshSig { namespace, .. }, Binding::None) if namespace != GIT_NAMESPACE => {
                Err(Refusal::Namespace(String::from_utf8_lossy(&namespace).into_owned()))
            }
            (SignedData::SshSig { hash, digest, .. }, Binding::None) => match &grants.signing_key {
                Some(key) if key.0 == signer => Ok(Action::SignForGit { hash, digest }),
                Some(_) => Err(Refusal::NotTheSigningKey),
                None => Err(Refusal::SigningNotGranted),
            },
            (SignedData::Login { .. }, Binding::None) => Err(Refusal::UnboundLogin),
            (
                SignedData::Login { session_id, user, key, host_key },
                Binding::Granted { message, host_key: bound_key, session_id: bound_id, logins },
            ) => {
                if session_id != *bound_id || key != signer || host_key.is_some_and(|key| key != *bound_key) {
                    return Err(Refusal::UnboundLogin);
                }
                let covers_user = |index: &usize| grants.logins[*index].user.as_ref().is_none_or(|only| *only == user);
                let logins: Vec<_> = logins.iter().copied().filter(covers_user).collect();
                if logins.is_empty() {
                    return Err(Refusal::UserNotGranted(user));
                }
                Ok(Action::SignLogin { key: PublicKey(key), user, logins, binding: message.clone() })
            }
        }
    }
}
