//! The thread that appends to an audit log, so that a slow disk stalls no other work of the session.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::mpsc;

use tokio::sync::oneshot;
use vmtool_base::prompts::Notify;
use vmtool_base::stored::make_private_folder;
use vmtool_base::text;
use vmtool_trace::OrTrace;

use super::record::{AuditRecord, Event};

/// While the log cannot be written, lines are held for another try, up to about this many bytes.
const MAX_BACKLOG: usize = 16 << 20;

pub enum Job {
    Append(AuditRecord),
    /// Answered when every earlier record has been written, or has failed to be.
    Flush(oneshot::Sender<()>),
}

struct Writer {
    path: PathBuf,
    /// The log's first line, which is written only once there is another.
    heading: Event,
    /// Whole lines that have not been written yet.
    backlog: String,
    file: Option<File>,
}

/// Starts the thread, which ends when the sender is dropped.
pub fn start(path: PathBuf, heading: Event, notify: Notify) -> mpsc::Sender<Job> {
    let (sender, jobs) = mpsc::channel();
    let mut writer = Writer { path, heading, backlog: String::new(), file: None };
    std::thread::spawn(move || {
        let mut is_failing = false;
        for job in jobs {
            match job {
                Job::Append(record) => {
                    let result = writer.append(&record);
                    if let (Err(error), false) = (&result, is_failing) {
                        notify(&format!(
                            "cannot write the audit log {}: {error}; make room there, or set XDG_STATE_HOME. It is tried again with each call",
                            writer.path.display()
                        ));
                    }
                    is_failing = result.is_err();
                }
                Job::Flush(done) => {
                    // The caller may have been cancelled.
                    done.send(()).ok();
                }
            }
        }
    });
    sender
}

impl Writer {
    /// Writes `record` after whatever earlier tries have left. A failure leaves no partial line in the file.
    fn append(&mut self, record: &AuditRecord) -> io::Result<()> {
        if self.backlog.len() < MAX_BACKLOG {
            self.backlog += &to_line(record)?;
        }
        // After a failure the file is opened again, because the user may have deleted it to make room.
        let mut file = match self.file.take() {
            Some(file) => file,
            None => {
                self.path.parent().map(make_private_folder).transpose()?;
                File::options().append(true).create(true).mode(0o600).open(&self.path)?
            }
        };
        let length = file.metadata()?.len();
        let heading = if length == 0 { to_line(&AuditRecord::now(self.heading.clone()))? } else { String::new() };
        if let Err(error) = file.write_all((heading + &self.backlog).as_bytes()) {
            file.set_len(length).ok_or_trace("remove a partial line from the audit log");
            return Err(error);
        }
        self.file = Some(file);
        self.backlog = String::new();
        Ok(())
    }
}

fn to_line(record: &AuditRecord) -> io::Result<String> {
    Ok(text::escape_in_json(&serde_json::to_string(record)?) + "\n")
}
