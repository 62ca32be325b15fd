//! Has a VM offer a Docker daemon, and tells the model when there is none.

use std::sync::atomic::{AtomicBool, Ordering};

use tokio_util::sync::CancellationToken;
use vmtool_protocol::guest::{AgentClient, DOCKER_PROGRAMS, DockerSetup, Environment};
use vmtool_protocol::setup::TRUST_FOLDER;
use vmtool_settings::Settings;

use crate::note::Note;
use crate::vm::{Vm, VmError, new_call};

const ENABLE_TIMEOUT_SECONDS: f64 = 60.0;

/// Has the agent listen on Docker's socket. `env` is a command's environment. Returns the programs that the guest lacks,
/// as a list in words, if there are any.
pub async fn enable(settings: &Settings, vm: &Vm, mut env: Environment) -> Result<Option<String>, VmError> {
    let setup = DockerSetup {
        path: env.remove("PATH").unwrap_or_default(),
        trust_variables: env.into_iter().filter(|(_, value)| value.starts_with(TRUST_FOLDER)).collect(),
        images: settings.docker_images().iter().map(ToString::to_string).collect(),
    };
    let request = vm.agent.enable_docker(setup);
    let reported = vm.supervise(new_call(), Some(ENABLE_TIMEOUT_SECONDS), &CancellationToken::new(), request).await?;
    let missing: Vec<_> = DOCKER_PROGRAMS.into_iter().filter(|name| reported.iter().any(|one| one == name)).collect();
    Ok((!missing.is_empty()).then(|| missing.join(", ")))
}

/// Whether a shell command seems to run Docker's client.
pub fn runs_client(command: &str) -> bool {
    let is_client = |part: &str| {
        let mut words = part.split_whitespace().skip_while(|word| *word == "sudo" || word.contains('='));
        matches!(words.next(), Some("docker" | "docker-compose"))
    };
    command.split([';', '&', '|', '(', '\n']).any(is_client)
}

/// The note that the VM has no daemon, which a session gives once.
#[derive(Default)]
pub struct DockerHint {
    is_given: AtomicBool,
}

impl DockerHint {
    pub fn take(&self) -> Option<Note> {
        (!self.is_given.swap(true, Ordering::Relaxed)).then_some(Note::NoDocker)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_command_in_the_place_of_a_program_counts() {
        assert_eq!(["docker ps", "cd a && A=1 sudo docker-compose up"].map(runs_client), [true; 2]);
        assert_eq!(["grep docker a", "cd docker && make"].map(runs_client), [false; 2]);
    }
}
