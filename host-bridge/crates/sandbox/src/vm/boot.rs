//! Starts a VM, from a snapshot if there is one: it starts the helper processes, and waits for the agent.

use std::collections::HashSet;
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use tokio::io::AsyncWriteExt;
use tokio::sync::{oneshot, watch};
use vmtool_base::prompts::Notify;
use vmtool_base::sync::lock;
use vmtool_base::task::blocking;
use vmtool_base::text;
use vmtool_confine::stream_offers;
use vmtool_protocol::client::Client;
use vmtool_protocol::guest::AgentClient;
use vmtool_protocol::setup::{CONTROL_PORT, Setup};
use vmtool_protocol::socket::into_tokio;
use vmtool_protocol::{client, frame};
use vmtool_settings::Settings;
use vmtool_store::image::Image;
use vmtool_trace::{OrTrace, Stopwatch};
use vmtool_vmm::control::{VmFiles, VmSpec};

use super::boot_error::BootError;
use super::prepare::{Origin, Prepared, prepare};
use super::process::VmmProcess;
use super::stop::{StopHandle, VmParts};
use super::vmm_control::VmmControl;
use super::{Vm, machine, new_call};
use crate::network::{EgressProcess, Network};
use crate::plan::SharePlan;

/// How long a cold boot may take. It is far more than even emulation on a busy host needs.
const BOOT_TIMEOUT: Duration = Duration::from_secs(180);
/// How long a start from a snapshot may take, before the guest is booted cold instead.
const RESTORE_TIMEOUT: Duration = Duration::from_secs(60);

impl Vm {
    /// Starts the egress process and the VMM, and returns when the guest's agent answers.
    ///
    /// If a start from a snapshot fails in any way, the snapshot is deleted and the guest boots cold. After a cold boot, a
    /// snapshot is made in the background.
    pub async fn boot(settings: Arc<Settings>, network: Arc<Network>, notify: Notify) -> Result<Self, BootError> {
        let notify = without_repeats(notify);
        let (mut origin, mut outcome) = Self::start(&settings, &network, &notify, true).await?;
        let mut restore_failure = None;
        if let (Origin::Snapshot(recipe), Err(error)) = (&origin, &outcome) {
            let reason = text::one_line(&error.to_string());
            tracing::warn!(reason, "cannot start from the snapshot, so the guest boots cold");
            let entry = recipe.entry.clone();
            blocking(move || entry.remove()).await;
            restore_failure = Some(reason);
            (origin, outcome) = Self::start(&settings, &network, &notify, false).await?;
        }
        // If the cold boot has failed too, the snapshot was not to blame.
        let vm = outcome?;
        if let Origin::Kernel(Some(recipe)) = origin {
            let make = move || {
                if let Some(reason) = restore_failure {
                    recipe.entry.record_failure(&reason);
                }
                recipe.make_in_background();
            };
            drop(tokio::task::spawn_blocking(make));
        }
        Ok(vm)
    }

    /// Makes one attempt. The outer error comes from the preparation, and the inner one from a VM that has been started.
    async fn start(
        settings: &Arc<Settings>,
        network: &Arc<Network>,
        notify: &Notify,
        may_restore: bool,
    ) -> Result<(Origin, Result<Self, BootError>), BootError> {
        let mut stopwatch = Stopwatch::start("boot");
        let (process, control) = VmmProcess::start()?;
        stopwatch.lap("start the VMM");

        let (send_authority, authority) = oneshot::channel();
        let preparing = {
            let (settings, network, notify) = (settings.clone(), network.clone(), notify.clone());
            let control = control.try_clone()?;
            blocking(move || {
                let add_network_files = |plan: &SharePlan, image: Option<&Image>, setup: &mut Setup| {
                    plan.install_user_settings(&settings, &network.guest_credentials(), setup);
                    // If the egress process has not started, the boot fails anyway.
                    let authority: Option<Vec<u8>> = authority.blocking_recv().unwrap_or_default();
                    network.install(authority.as_ref(), plan, image, setup)
                };
                prepare(&settings, &control, may_restore, add_network_files, &*notify)
            })
        };
        let starting_egress = async {
            let started = EgressProcess::start(network.clone()).await?;
            // The preparation may have failed already.
            send_authority.send(started.0.authority.clone()).ok();
            io::Result::Ok(started)
        };
        let (prepared, egress) = tokio::join!(preparing, starting_egress);
        let (egress, frames) = egress?;
        let Prepared { origin, machine, mut spec, disks, setup, plan, fork, image_env } = prepared?;
        network.secrets.insert_placeholders(&mut spec.guard_rules.placeholders);
        stopwatch.lap("start the egress process, and prepare the guest, shares and disks");

        let kept_disk = settings.keep().filter(|_| setup.is_kept).cloned();
        let (stream_offers, vmms_stream_offers) = stream_offers::offer_channel()?;
        let to_agent = stream_offers::offer_stream(&stream_offers, CONTROL_PORT)?;
        let files = VmFiles { disks, stream_offers: vmms_stream_offers, frames };
        let is_restored = matches!(origin, Origin::Snapshot(_));
        let limit = if is_restored { RESTORE_TIMEOUT } else { BOOT_TIMEOUT };
        let (control, agent, shell) = match tokio::time::timeout(limit, greet(control, files, &spec, to_agent, setup))
            .await
        {
            Ok(Some(greeted)) => greeted,
            failure => {
                let (mut report, ()) = tokio::join!(process.end(), egress.end());
                if let Some(name) = kept_disk.filter(|_| !is_restored) {
                    report +=
                        &format!("\nIf the kept disk's content is the cause, 'vmtool disk reset {name}' empties it.");
                }
                let error = if failure.is_ok() { BootError::Stopped(report) } else { BootError::Hung(limit, report) };
                return Ok((origin, Err(error)));
            }
        };
        stopwatch.lap("boot the guest");
        let (cpus, memory_mib, machine) = (machine.cpus, machine.memory_mib, machine::name(&machine.kind));
        tracing::info!(machine, cpus, memory_mib, from_snapshot = is_restored, "a VM has booted");

        let parts = Arc::new(VmParts { agent: agent.clone(), process, egress, dirty_marker: Arc::default() });
        let stop_handle = StopHandle::new(parts.clone());
        let is_busy = watch::Sender::new(true);
        let vm = Self {
            machine,
            control: VmmControl::start(control, agent.clone(), is_busy.subscribe(), stop_handle.clone()),
            is_busy,
            visible_in_place: plan.visible_in_place(),
            git_signing: plan.git_signing(),
            default_env: plan.installs.env.clone(),
            is_workspace_a_symlink: plan.is_workspace_a_symlink(),
            path_mappings: plan.path_mappings(),
            tracked: plan.tracked.map(|tracked| Arc::new(tracked.into())),
            copied: Default::default(),
            tool_streams: Default::default(),
            shell,
            image_env,
            kept_disk,
            fork,
            agent,
            stream_offers,
            parts,
            stop_handle,
        };
        Ok((origin, Ok(vm)))
    }
}

/// Gives the VMM its devices and the agent its set-up, and waits for the agent to answer.
///
/// Returns the VMM's control socket, the agent's client and the guest's shell, or `None` if the VM has stopped.
async fn greet(
    control: UnixStream,
    files: VmFiles,
    spec: &VmSpec,
    to_agent: UnixStream,
    mut setup: Setup,
) -> Option<(tokio::net::UnixStream, Arc<Client>, String)> {
    let send = async {
        files.send(&control)?;
        drop(files);
        let mut control = into_tokio(control)?;
        frame::write(&mut control, serde_json::to_string(spec)?).await?;
        setup.now = SystemTime::now();
        let json = serde_json::to_vec(&setup)?;
        let length = u32::try_from(json.len()).map_err(io::Error::other)?;
        let mut to_agent = into_tokio(to_agent)?;
        to_agent.write_all(&[&length.to_le_bytes()[..], &json].concat()).await?;
        io::Result::Ok((control, Arc::new(client::connect(to_agent))))
    };
    let (control, agent) = send.await.ok_or_trace("send the VM's specification and set-up")?;
    let shell = agent.hello(new_call()).await.ok_or_trace("greet the agent")?;
    Some((control, agent, text::excerpt(&shell)))
}

/// Passes each notice on only once, since a second attempt would repeat those of the first.
fn without_repeats(notify: Notify) -> Notify {
    let given = Mutex::new(HashSet::new());
    Arc::new(move |notice| {
        if lock(&given).insert(notice.to_owned()) {
            notify(notice);
        }
    })
}
