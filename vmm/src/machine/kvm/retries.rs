//! Decides which of KVM's errors are worth another attempt.

use std::io;

/// How often in a row `KVM_RUN` may ask to be called again. A vCPU that waits to be started does so a few times.
const MAX_RUN_RETRIES: u32 = 1000;

/// Repeats `attempt` for as long as a signal interrupts it, as any pending one does to `KVM_CREATE_VM`.
pub fn retry_if_interrupted<T>(
    mut attempt: impl FnMut() -> Result<T, kvm_ioctls::Error>,
) -> Result<T, kvm_ioctls::Error> {
    loop {
        match attempt() {
            Err(error) if error.errno() == libc::EINTR => {}
            outcome => return outcome,
        }
    }
}

/// Counts the failures of `KVM_RUN` since its last success.
#[derive(Default)]
pub struct RunRetries(u32);

impl RunRetries {
    /// Fails unless `KVM_RUN` should be called again after `error`.
    pub fn allow(&mut self, error: kvm_ioctls::Error) -> io::Result<()> {
        match error.errno() {
            libc::EINTR => Ok(()),
            libc::EAGAIN if self.0 < MAX_RUN_RETRIES => {
                self.0 += 1;
                Ok(())
            }
            libc::EAGAIN => Err(io::Error::other(
                "KVM cannot start its own thread; raise the limit on tasks (pids.max, or TasksMax in systemd)",
            )),
            _ => Err(error.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use kvm_ioctls::Error;

    use super::*;

    #[test]
    fn only_an_interruption_is_retried() {
        let mut errors = [libc::EINTR, libc::EINTR, libc::EBUSY].into_iter();
        let outcome = retry_if_interrupted(|| errors.next().map_or(Ok(()), |errno| Err(Error::new(errno))));
        assert_eq!(outcome, Err(Error::new(libc::EBUSY)));
    }

    #[test]
    fn a_vcpu_that_can_never_run_fails_and_names_the_limit() {
        let mut retries = RunRetries::default();
        let error = (0..10 * MAX_RUN_RETRIES).find_map(|_| retries.allow(Error::new(libc::EAGAIN)).err());
        assert!(error.unwrap().to_string().contains("pids.max"));
        assert!(retries.allow(Error::new(libc::EINTR)).is_ok());
    }
}
