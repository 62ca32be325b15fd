//! The wording of the notes about ssh keys and signatures.

use vmtool_ssh_filter::Refusal;

use crate::network::refusal::SshRefusal;
use crate::ssh::keyring::SignFailure;

const HOW_TO_GRANT: &str = "--ssh-host [USER@]HOST, in a new session";
const HOW_TO_LOAD: &str = "The user can load it with `ssh-add` on the host, into the agent that SSH_AUTH_SOCK named when \
    this session began";

/// Returns the cause of a refusal and its cure.
pub fn explain(refusal: &SshRefusal) -> String {
    match refusal {
        SshRefusal::Filter(Refusal::KeyChange) => {
            "the user's agent cannot be changed from the VM. For keys of your own, start another with `eval $(ssh-agent)`"
                .to_owned()
        }
        SshRefusal::Filter(Refusal::Forwarding) => {
            "the user's keys cannot be used from another machine. Leave out -A and ForwardAgent".to_owned()
        }
        SshRefusal::Filter(Refusal::ServerNotGranted) => format!(
            "the server's key is not that of a granted host, by the user's known_hosts. The user can grant one with {HOW_TO_GRANT}"
        ),
        SshRefusal::Filter(Refusal::UnboundLogin) => {
            "the client did not prove which server it is talking to. Use OpenSSH's ssh, 8.9 or later".to_owned()
        }
        SshRefusal::Filter(Refusal::UserNotGranted(_)) => {
            format!("only another account is granted on that server. The user can grant this one with {HOW_TO_GRANT}")
        }
        SshRefusal::Filter(Refusal::SigningNotGranted) => {
            "this session may not sign. The user can allow that with --ssh-sign, in a new session".to_owned()
        }
        SshRefusal::Filter(Refusal::NotTheSigningKey) => {
            "only the key in the user's `user.signingkey` signs. Leave the choice of key to git's config".to_owned()
        }
        SshRefusal::Filter(Refusal::Malformed | Refusal::OtherRequest | Refusal::Namespace(_) | Refusal::UnknownData) => {
            "the VM's agent signs only for git, and for logins to granted hosts".to_owned()
        }
        SshRefusal::Keyring(SignFailure::NoKey, _) => {
            format!("the user's agent does not have that key, and no file without a passphrase does. {HOW_TO_LOAD}")
        }
        SshRefusal::Keyring(SignFailure::Declined, _) => {
            "the user's own agent did not sign. It may be locked, or the user may not have confirmed. Ask them".to_owned()
        }
        SshRefusal::NoLoginKeys => {
            format!("the user's agent has no key for that host, and no file without a passphrase has one. {HOW_TO_LOAD}")
        }
        SshRefusal::TooMany => "this session has reached its limit of signatures. The user can start a new one".to_owned(),
    }
}
