//! `vmtool kubernetes`.

use std::ffi::OsStr;
use std::time::Duration;

use vmtool_base::text;
use vmtool_base::user::User;
use vmtool_settings::config::ObjectName;
use vmtool_settings::{Options, Settings, find_workspace};

use super::review::{NOT_DONE, print_json};
use super::{Exit, block_on, confirm, print};
use crate::kubernetes::inventory::{self, Entry};
use crate::kubernetes::manifest::{self, Origin};
use crate::kubernetes::{Cluster, entrypoint, janitor};

#[derive(clap::Subcommand)]
pub enum KubernetesCommand {
    /// List the pods that any client has created in a namespace, or with a pool the claims
    List {
        #[command(flatten)]
        namespace: NamespaceArgument,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Delete those that have ended, and those that have not started in time
    Prune(PruneArguments),
    /// Print the pod or the claim that --kubernetes would create. This needs no cluster
    Manifest {
        /// Print JSON instead of YAML
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        options: Box<Options>,
    },
    /// Run as a pod's main process, which exits when the pod has had no client for a while
    Entrypoint {
        /// How long the pod lives without a client, such as 10m
        #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
        idle_timeout: Duration,
        /// Wait for the first client for ever, as a pod in a warm pool must
        #[arg(long)]
        pooled: bool,
    },
}

#[derive(clap::Args)]
pub struct NamespaceArgument {
    /// The namespace [default: the project's, or else that of the kubeconfig's context]
    #[arg(long, short = 'n', visible_alias = "namespace", value_name = "NAMESPACE")]
    kubernetes: Option<ObjectName>,
}

#[derive(clap::Args)]
pub struct PruneArguments {
    /// Delete just these, even if they are in use. Changes that have not been downloaded are lost
    #[arg(value_name = "NAME")]
    names: Vec<ObjectName>,
    /// Also delete all that are in use, whoever they belong to
    #[arg(long, conflicts_with = "names")]
    all: bool,
    /// Do not ask for confirmation of --all
    #[arg(long, requires = "all")]
    yes: bool,
    /// Only list what would be deleted
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    namespace: NamespaceArgument,
}

pub fn run(command: KubernetesCommand, user: User) -> Exit {
    match command {
        KubernetesCommand::List { namespace, json } => list(namespace, json, user),
        KubernetesCommand::Prune(arguments) => prune(arguments, user),
        KubernetesCommand::Manifest { json, options } => print_manifest(&options, json, user),
        KubernetesCommand::Entrypoint { idle_timeout, pooled } => {
            block_on(async { Ok(entrypoint::run(&user, idle_timeout, pooled).await?) }).map(|()| 0)
        }
    }
}

/// The main function of a pod's janitor.
pub fn run_janitor(orders: &OsStr) -> Exit {
    block_on(janitor::wait_for_client(orders.as_encoded_bytes(), User::current()?)?).map(|()| 0)
}

fn list(namespace: NamespaceArgument, json: bool, user: User) -> Exit {
    let options = Options::default().with_kubernetes(namespace.kubernetes);
    let base = Settings::resolve_base(&options, user)?;
    let settings = base.pod(&options);
    let (entries, cluster) = block_on(async {
        let cluster = Cluster::connect(&base, &settings).await?;
        Ok((inventory::list(&cluster, &settings, None).await?, cluster))
    })?;
    if json {
        print_json(&entries)?;
    } else if entries.is_empty() {
        print(&format!("vmtool has nothing in the namespace {}.", cluster.namespace))?;
    } else {
        let row = |Entry { name, state, created, client, workspace, .. }| {
            [name.to_string(), state.to_owned(), created, client, workspace]
        };
        let heading = ["NAME", "STATE", "CREATED", "CLIENT", "WORKSPACE"].map(str::to_owned);
        print(&text::table(&[heading].into_iter().chain(entries.into_iter().map(row)).collect::<Vec<_>>()))?;
    }
    Ok(0)
}

fn prune(PruneArguments { names, all, yes, dry_run, namespace }: PruneArguments, user: User) -> Exit {
    let options = Options::default().with_kubernetes(namespace.kubernetes);
    let base = Settings::resolve_base(&options, user)?;
    let settings = base.pod(&options);
    block_on(async {
        let cluster = Cluster::connect(&base, &settings).await?;
        let mut entries = inventory::list(&cluster, &settings, None).await?;
        if let Some(name) = names.iter().find(|name| entries.iter().all(|entry| entry.name != **name)) {
            let namespace = &cluster.namespace;
            return Err(
                format!("vmtool has no {name} in the namespace {namespace}; see 'vmtool kubernetes list'").into()
            );
        }
        entries.retain(|entry| entry.state != "deleting");
        let is_chosen =
            |entry: &Entry| if names.is_empty() { all || entry.is_left_over() } else { names.contains(&entry.name) };
        let (chosen, kept): (Vec<_>, Vec<_>) = entries.into_iter().partition(is_chosen);
        let in_use = chosen.iter().filter(|entry| !entry.is_left_over()).count();
        let question = format!("This ends {} that may be in use. Go on?", text::count(in_use, "session"));
        if all && in_use > 0 && !yes && !dry_run && !confirm(&question, "check the list with --dry-run")? {
            return Ok(NOT_DONE);
        }
        for entry in &chosen {
            if !dry_run {
                entry.remove(&cluster, &settings, base.user()).await?;
            }
            print(&format!("{} {} ({})", if dry_run { "Would delete" } else { "Deleted" }, entry.name, entry.state))?;
        }
        if names.is_empty() && !kept.is_empty() {
            print(&format!(
                "Kept {} that may be in use. One without a client ends by itself, or name it to delete it.",
                kept.len()
            ))?;
        } else if chosen.is_empty() {
            print("There is nothing to delete.")?;
        }
        Ok(0)
    })
}

fn print_manifest(options: &Options, json: bool, user: User) -> Exit {
    let settings = Settings::resolve_base(options, user)?;
    let origin = Origin { settings: &settings, workspace: &find_workspace(options.workspace())?, fork: options.fork() };
    let object = manifest::build(&manifest::new_name()?, &settings.pod(options), &origin)?;
    print(if json { serde_json::to_string_pretty(&object)? } else { serde_saphyr::to_string(&object)? }.trim_end())?;
    Ok(0)
}
