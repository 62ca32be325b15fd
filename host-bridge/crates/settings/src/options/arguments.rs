//! Serialises options for another vmtool process, as a list of command-line arguments.
//!
//! That is the form that `VMTOOL_SERVE_ARGS` and the remote link carry, and that the user pastes to resume a session. It is
//! derived from the fields of [`Options`], so no flag can be left out.

use clap::Parser;
use serde::ser::Error;
use serde::{Serialize, Serializer};
use serde_json::Value;

use super::{ForkName, Options};
use crate::config::{DiskName, Mount, Publication, Size, Transport};
use crate::image_name::ImageName;

#[derive(Parser)]
struct CommandLine {
    #[command(flatten)]
    options: Options,
}

impl Options {
    /// Returns arguments that parse back to these options. All paths but the workspace's mean the same in any folder.
    pub fn to_arguments(&self) -> Result<Vec<String>, serde_json::Error> {
        let fields: serde_json::Map<_, _> = serde_json::from_value(serde_json::to_value(self)?)?;
        let mut arguments = Vec::new();
        for (flag, value) in &fields {
            push_arguments(flag, value, &mut arguments)?;
        }
        Ok(arguments)
    }

    /// Parses the result of [`Self::to_arguments`], which another release may have made. The error is one line.
    pub fn from_arguments(arguments: &[String]) -> Result<Self, String> {
        let words = ["vmtool"].into_iter().chain(arguments.iter().map(String::as_str));
        match CommandLine::try_parse_from(words) {
            Ok(parsed) => Ok(parsed.options),
            Err(error) => Err(error.to_string().lines().next().unwrap_or_default().to_owned()),
        }
    }
}

fn push_arguments(flag: &str, value: &Value, arguments: &mut Vec<String>) -> Result<(), serde_json::Error> {
    match value {
        Value::Null | Value::Bool(false) => {}
        Value::Bool(true) => arguments.push(format!("--{flag}")),
        Value::String(text) => arguments.push(format!("--{flag}={text}")),
        // As a float, which prints a whole number of seconds without `.0`.
        Value::Number(number) => arguments.push(format!("--{flag}={}", number.as_f64().unwrap_or(f64::NAN))),
        Value::Array(items) => items.iter().try_for_each(|item| push_arguments(flag, item, arguments))?,
        Value::Object(_) => return Err(Error::custom(format!("the value of --{flag} is not serialised as text"))),
    }
    Ok(())
}

/// Serialises each `--env` as `NAME` or `NAME=VALUE`.
pub fn variables<S: Serializer>(variables: &[(String, Option<String>)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(variables.iter().map(|(name, value)| match value {
        Some(value) => format!("{name}={value}"),
        None => name.clone(),
    }))
}

pub fn comma_separated<S: Serializer>(items: &Option<Vec<String>>, serializer: S) -> Result<S::Ok, S::Error> {
    items.as_ref().map(|items| items.join(",")).serialize(serializer)
}

macro_rules! serialize_as_displayed {
    ($($type:ty),*) => {$(
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    )*};
}

serialize_as_displayed!(DiskName, ForkName, Publication, Size, Transport);

impl Serialize for ImageName {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.to_argument())
    }
}

impl Serialize for Mount {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let host = std::path::absolute(&self.host).map_err(Error::custom)?;
        let guest = self.guest.as_ref().map(|guest| format!(":{}", guest.display())).unwrap_or_default();
        let access = if self.writable { "rw" } else { "ro" };
        serializer.collect_str(&format_args!("{}{guest}:{access}", host.display()))
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    /// Every flag, spelled as other releases send and expect it.
    const EVERY_FLAG: [&str; 32] = [
        "--allow-host=GET a.test/v1/",
        "--allow-host=b.test:443",
        "--allow-tools=read,ls",
        "--backend=qemu",
        "--cpus=2",
        "--disk=1G",
        "--docker",
        "--docker-image=reg.test/a:1",
        "--env=A",
        "--env=B=c=d",
        "--force-workspace",
        "--fork=try-1",
        "--guest-dir=web/node_modules",
        "--image=docker://reg.test/a/b:1",
        "--keep=disk",
        "--map-host=db.test:1=127.0.0.1:2",
        "--memory=1536M",
        "--mount=/a:/b:rw",
        "--mount=/c:ro",
        "--no-undo",
        "--publish=0:80",
        "--read-only",
        "--remote=ssh 'a b'",
        "--remote-workspace=~/w",
        "--root",
        "--secret=TOKEN=a.test",
        "--ssh-host=git@a.test:22",
        "--ssh-sign",
        "--strict-sync",
        "--timeout=5",
        "--workdir=host",
        "--workspace=/w",
    ];
    /// The rest, which cannot be given with all of those.
    const CONFLICTING_FLAGS: [&str; 1] = ["--kubernetes=agents"];

    #[test]
    fn every_flag_survives_serialisation() {
        for flag in CommandLine::command().get_arguments().filter_map(clap::Arg::get_long) {
            let is_sampled =
                EVERY_FLAG.iter().chain(&CONFLICTING_FLAGS).any(|sample| sample[2..].split('=').next() == Some(flag));
            assert!(is_sampled, "add --{flag} to EVERY_FLAG");
        }
        for flags in [&EVERY_FLAG[..], &CONFLICTING_FLAGS] {
            let options = Options::from_arguments(&flags.iter().map(ToString::to_string).collect::<Vec<_>>()).unwrap();
            assert_eq!(options.to_arguments().unwrap(), flags);
        }
    }

    #[test]
    fn no_options_give_no_arguments() {
        assert_eq!(Options::default().to_arguments().unwrap(), [""; 0]);
    }

    #[test]
    fn a_relative_mount_is_passed_on_as_an_absolute_one() {
        let arguments = Options::from_arguments(&["--mount=data".into()]).unwrap().to_arguments().unwrap();
        assert_eq!(arguments, [format!("--mount={}/data:ro", std::env::current_dir().unwrap().display())]);
    }
}
