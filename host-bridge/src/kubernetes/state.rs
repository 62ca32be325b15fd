//! Reads from the status of a pod or a claim whether it runs, is still to come, or has failed and why.

use serde_json::Value;
use vmtool_base::text;

use super::manifest::CONTAINER;

/// The reasons for which agent-sandbox gives up on a claim.
const FINAL_CLAIM_REASONS: [&str; 10] = [
    "WarmPoolNotFound",
    "TemplateNotFound",
    "InvalidMetadata",
    "InvalidConfiguration",
    "EnvVarsInjectionRejected",
    "VolumeClaimTemplatesError",
    "ClaimExpired",
    "SandboxExpired",
    "PodFailed",
    "PodSucceeded",
];

/// The texts follow the words "the pod NAME" or "the claim NAME", and are safe to print.
#[derive(Debug, PartialEq, Eq)]
pub enum State {
    Waiting(String),
    Running,
    /// It has not started, and is not expected to.
    Stuck(String),
    /// It has ended, or is being deleted.
    Ended(String),
}

/// With `has_autoscaler`, a pod that fits on no node is waited for.
pub fn of_pod(pod: &Value, is_gone: bool, has_autoscaler: bool) -> State {
    let status = &pod["status"];
    let containers =
        || ["initContainerStatuses", "containerStatuses"].into_iter().flat_map(|list| items(&status[list]));
    let ours =
        containers().find(|container| container["name"] == CONTAINER).map_or(&Value::Null, |ours| &ours["state"]);
    if let Some(why) = why_ended(pod, is_gone, &ours["terminated"]) {
        return State::Ended(why);
    }
    if ours["running"].is_object() {
        return State::Running;
    }
    if let Some(why) = containers().find_map(|container| why_not_started(&container["state"]["waiting"])) {
        return State::Stuck(why);
    }
    match condition(pod, "PodScheduled", "False") {
        Some(unscheduled) => {
            let message = field(unscheduled, "message");
            if unscheduled["reason"] != "Unschedulable" || has_autoscaler || can_fit_later(&message) {
                return State::Waiting(format!("is waiting for room on a node ({message})"));
            }
            State::Stuck(format!(
                "fits on no node ({message}); check its size, and `kvm-resource` and `node-selector` in [kubernetes], or set autoscaler = true there if the cluster adds nodes"
            ))
        }
        None => State::Waiting(match pod["spec"]["nodeName"].as_str() {
            Some(node) => format!("is starting on the node {}, which may have to pull its image", text::one_line(node)),
            None => "is waiting for the scheduler".to_owned(),
        }),
    }
}

/// A claim counts as running once a sandbox answers it. The sandbox's pod tells the rest.
pub fn of_claim(claim: &Value, is_gone: bool) -> State {
    if is_gone || is_being_deleted(claim) {
        return State::Ended("was deleted; start again, and check what deletes claims in this namespace".to_owned());
    }
    let not_ready = condition(claim, "Ready", "False");
    if let Some(failure) = not_ready
        && (FINAL_CLAIM_REASONS.contains(&&*field(failure, "reason"))
            || field(failure, "message").contains("forbidden"))
    {
        return State::Ended(format!(
            "has failed ({}); check `pool` in [kubernetes], and its template",
            reason(failure)
        ));
    }
    match not_ready {
        _ if claim["status"]["sandbox"]["name"].is_string() => State::Running,
        Some(pending) => State::Waiting(format!("is waiting for a sandbox ({})", reason(pending))),
        None => State::Waiting("is waiting for agent-sandbox's controller".to_owned()),
    }
}

pub fn is_being_deleted(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

/// `terminated` is the state of vmtool's container, if that has ended.
fn why_ended(pod: &Value, is_gone: bool, terminated: &Value) -> Option<String> {
    let status = &pod["status"];
    Some(if status["reason"] == "Evicted" {
        format!(
            "was evicted ({}); raise --disk, --memory or [kubernetes.resources], and start again",
            field(status, "message")
        )
    } else if let Some(disruption) = condition(pod, "DisruptionTarget", "True") {
        format!(
            "was evicted ({}); start again, or protect it with a priority class or a disruption budget",
            reason(disruption)
        )
    } else if is_gone || is_being_deleted(pod) {
        "was deleted; start again, and check what deletes pods in this namespace".to_owned()
    } else if terminated["reason"] == "OOMKilled" {
        "has run out of memory (OOMKilled); raise the memory limit in [kubernetes.resources]".to_owned()
    } else if status["phase"] == "Failed" && status["reason"].is_string() {
        format!("has failed ({}); check its node and the `pod-template`, and start again", reason(status))
    } else if terminated["exitCode"] == 0 {
        "has ended, because it had no client for its `idle-timeout` or its node is shutting down; start again"
            .to_owned()
    } else if terminated.is_object() {
        format!("has failed ({}); check that its image holds this version of vmtool", reason(terminated))
    } else if status["phase"] == "Failed" {
        "has failed before vmtool could start; check the `pod-template`".to_owned()
    } else {
        return None;
    })
}

/// `waiting` is the state of a container that has not started.
fn why_not_started(waiting: &Value) -> Option<String> {
    let message = field(waiting, "message");
    // The kubelet gives these when it starts many pods at once, and then succeeds.
    if message.contains("QPS exceeded") || message.contains("failed to sync") {
        return None;
    }
    let (problem, cure) = match waiting["reason"].as_str()? {
        "ErrImagePull" | "ImagePullBackOff" | "InvalidImageName" | "ErrImageNeverPull" => {
            ("cannot get its image", "check `image` in [kubernetes], and `imagePullSecrets` in the `pod-template`")
        }
        "CreateContainerConfigError" => ("cannot start", "check [kubernetes.secrets] and the `pod-template`"),
        "CreateContainerError" | "RunContainerError" | "PostStartHookError" | "CrashLoopBackOff" => {
            ("cannot start", "check its image and the `pod-template`")
        }
        _ => return None,
    };
    Some(format!("{problem} ({}); {cure}", reason(waiting)))
}

/// Whether the scheduler's message says that some node would do if other pods left it. The part about preemption tells that
/// apart from a node that is too small even when it is empty.
fn can_fit_later(message: &str) -> bool {
    let verdict = message.split_once("preemption: 0/").map_or(message, |(_, preemption)| preemption);
    ["No preemption victims", "Insufficient", "Too many pods"].iter().any(|words| verdict.contains(words))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn condition<'o>(object: &'o Value, kind: &str, status: &str) -> Option<&'o Value> {
    items(&object["status"]["conditions"]).find(|condition| condition["type"] == kind && condition["status"] == status)
}

fn field(object: &Value, name: &str) -> String {
    text::one_line(object[name].as_str().unwrap_or_default().trim())
}

/// Returns an object's `reason`, with its `message` if it has one.
fn reason(object: &Value) -> String {
    format!("{}: {}", field(object, "reason"), field(object, "message")).trim_end_matches([':', ' ']).to_owned()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn unscheduled(message: &str, has_autoscaler: bool) -> State {
        let condition =
            json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message});
        of_pod(&json!({"status": {"conditions": [condition]}}), false, has_autoscaler)
    }

    fn with_container(state: Value) -> State {
        of_pod(&json!({"status": {"containerStatuses": [{"name": CONTAINER, "state": state}]}}), false, false)
    }

    #[test]
    fn a_pod_waits_only_if_some_node_could_take_it() {
        let full = "0/3 nodes are available: 1 Insufficient cpu, 2 node(s) had untolerated taint. preemption: 0/3 nodes are \
            available: 1 No preemption victims found for incoming pod, 2 Preemption is not helpful for scheduling.";
        let too_small = "0/1 nodes are available: 1 Insufficient cpu. preemption: 0/1 nodes are available: 1 Preemption is \
            not helpful for scheduling.";
        assert!(matches!(unscheduled(full, false), State::Waiting(_)));
        assert!(matches!(unscheduled("0/1 nodes are available: 1 Too many pods.", false), State::Waiting(_)));
        for message in [too_small, "no nodes available to schedule pods"] {
            assert!(matches!(unscheduled(message, false), State::Stuck(why) if why.contains(message)));
            assert!(matches!(unscheduled(message, true), State::Waiting(_)));
        }
    }

    #[test]
    fn a_throttled_pull_is_waited_for() {
        let pull = |message| with_container(json!({"waiting": {"reason": "ErrImagePull", "message": message}}));
        assert!(matches!(pull("pull QPS exceeded"), State::Waiting(_)));
        assert!(matches!(pull("not found"), State::Stuck(_)));
    }

    #[test]
    fn an_ended_container_is_explained_in_text_that_is_safe_to_print() {
        let ended = |reason, message| {
            with_container(json!({"terminated": {"exitCode": 137, "reason": reason, "message": message}}))
        };
        assert!(matches!(ended("OOMKilled", ""), State::Ended(why) if why.contains("memory limit")));
        assert!(matches!(ended("Error", "a\x1b[2J\nb"), State::Ended(why) if why.contains(r"Error: a\u{1b}[2J\nb")));
    }
}
