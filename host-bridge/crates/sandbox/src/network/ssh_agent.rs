//! Serves the guest's ssh agent. The filter decides about each request, and the user's own agent makes the signatures.

use std::io;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use vmtool_base::text;
use vmtool_ssh_filter::{Action, Filter, PublicKey, message};
use vmtool_store::audit::record::Event;

use super::Network;
use super::refusal::{Refusal, RefusalCause, SshRefusal};
use crate::ssh::keyring::{self, SignFailure};

/// The most signatures in one session. Each is logged, and a guest must not be able to fill the host's disk.
const MAX_SIGNATURES: u32 = 100_000;

impl Network {
    /// Answers the requests on one of the guest's connections, until that ends.
    pub async fn serve_ssh_agent(&self, guest: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<()> {
        let mut filter = Filter::default();
        loop {
            let request = match keyring::read_message(guest, message::MAX_REQUEST_SIZE).await {
                Ok(request) => request,
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    self.refuse_ssh(SshRefusal::Filter(vmtool_ssh_filter::Refusal::Malformed));
                    return Err(error);
                }
                Err(_) => return Ok(()),
            };
            let reply = self.answer_ssh(&mut filter, &request).await.unwrap_or_else(|refusal| {
                self.refuse_ssh(refusal);
                message::FAILURE.to_vec()
            });
            guest.write_all(&message::with_length(&reply)).await?;
        }
    }

    fn refuse_ssh(&self, refusal: SshRefusal) {
        self.record(Refusal { subject: refusal.subject(), cause: RefusalCause::Ssh(refusal.without_text()) });
    }

    async fn answer_ssh(&self, filter: &mut Filter, request: &[u8]) -> Result<Vec<u8>, SshRefusal> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let action = filter.decide(&self.ssh.grants, request, now).map_err(SshRefusal::Filter)?;
        let is_signature = matches!(action, Action::SignForGit { .. } | Action::SignLogin { .. });
        if is_signature && self.signature_count.load(Ordering::Relaxed) >= MAX_SIGNATURES {
            return Err(SshRefusal::TooMany);
        }
        match action {
            Action::Acknowledge => Ok(message::SUCCESS.to_vec()),
            Action::Decline => Ok(message::FAILURE.to_vec()),
            Action::ListKeys { includes_signing_key, logins } => {
                Ok(self.list_keys(includes_signing_key, &logins).await)
            }
            Action::SignForGit { hash, digest } => {
                let not_granted = SshRefusal::Filter(vmtool_ssh_filter::Refusal::SigningNotGranted);
                let signing = self.ssh.usable_signing().ok_or(not_granted)?;
                let signed = signing.keyring.sign(&self.settings, &signing.key, None, request).await;
                let reply = signed.map_err(|failure| SshRefusal::Keyring(failure, signing.key.fingerprint()))?;
                self.log_signature("git", &signing.key, format!("{hash}:{}", text::hex(digest))).await;
                Ok(reply)
            }
            Action::SignLogin { key, user, logins, binding } => {
                let mut failure = SignFailure::NoKey;
                for login in logins.iter().filter_map(|index| self.ssh.logins.get(*index)) {
                    match login.keyring.sign(&self.settings, &key, Some(&binding), request).await {
                        Ok(reply) => {
                            let subject = format!("{}@{}", text::excerpt(&user), login.mapping.to);
                            self.log_signature("login", &key, subject).await;
                            return Ok(reply);
                        }
                        Err(SignFailure::NoKey) => {}
                        Err(SignFailure::Declined) => {
                            failure = SignFailure::Declined;
                            break;
                        }
                    }
                }
                Err(SshRefusal::Keyring(failure, key.fingerprint()))
            }
        }
    }

    /// Returns the reply that lists the keys for `logins`. The signing key is listed even if no agent has it, so that git
    /// goes on to ask for a signature, and gets a note that says what is missing.
    async fn list_keys(&self, includes_signing_key: bool, logins: &[usize]) -> Vec<u8> {
        let mut found = Vec::new();
        for login in logins.iter().filter_map(|index| self.ssh.logins.get(*index)) {
            found.extend(login.keyring.keys(&self.settings).await);
        }
        if includes_signing_key {
            found.extend(self.ssh.grants.signing_key.clone());
        } else if found.is_empty() && !logins.is_empty() {
            self.refuse_ssh(SshRefusal::NoLoginKeys);
        }
        let mut keys = Vec::new();
        for key in found {
            if !keys.contains(&key) {
                keys.push(key);
            }
        }
        message::key_list(&keys)
    }

    /// Returns when the signature is in the audit log, which must be before the guest gets it.
    async fn log_signature(&self, purpose: &str, key: &PublicKey, subject: String) {
        self.signature_count.fetch_add(1, Ordering::Relaxed);
        self.audit.write(Event::Signature { purpose: purpose.to_owned(), key: key.fingerprint(), subject });
        self.audit.flush().await;
    }
}
