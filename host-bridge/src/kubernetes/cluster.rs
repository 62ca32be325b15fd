//! The requests that vmtool makes to the API server. Objects are plain JSON, since only a few of their fields are read.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::{AsyncBufReadExt, Stream, StreamExt};
use http::header::CONTENT_TYPE;
use http::{Method, Request};
use serde_json::{Value, json};
use url::form_urlencoded;
use vmtool_base::sync::lock;
use vmtool_base::task::blocking;
use vmtool_base::text;
use vmtool_settings::BaseSettings;
use vmtool_settings::config::ObjectName;
use vmtool_settings::pod::PodSettings;

use super::{Error, kubeconfig};

/// How long a request may take, with the client library's retries while the server is overloaded.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(90);
/// How long the server keeps a watch open.
pub const WATCH_DURATION: Duration = Duration::from_secs(600);
/// How often a creation is tried while others update the same quota.
const CREATE_ATTEMPTS: usize = 10;
const LIST_PAGE_SIZE: &str = "250";

/// The kinds of objects that vmtool uses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Pod,
    /// agent-sandbox's `SandboxClaim`.
    Claim,
    /// Its `Sandbox`, which answers a claim and owns a pod.
    Sandbox,
}

impl Kind {
    /// Returns the kind of the object that vmtool creates for a session.
    pub fn created_for(settings: &PodSettings) -> Self {
        if settings.config.pool.is_some() { Self::Claim } else { Self::Pod }
    }

    /// The kind's name in a message.
    pub fn noun(self) -> &'static str {
        match self {
            Self::Pod => "pod",
            Self::Claim => "claim",
            Self::Sandbox => "sandbox",
        }
    }
}

/// A request that has failed.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {reason}; {cure}")]
pub struct ApiError {
    action: String,
    reason: String,
    cure: &'static str,
    /// The HTTP status, if the server has answered.
    pub status: Option<u16>,
}

/// One namespace of a cluster.
#[derive(Clone)]
pub struct Cluster {
    /// The clones share it, so that a new login serves them all.
    client: Arc<Mutex<kube::Client>>,
    pub namespace: ObjectName,
    /// The kubeconfig's context, if there is a kubeconfig.
    pub context: Option<String>,
}

impl Cluster {
    /// Prepares a client, which makes no request yet. Without a namespace in the settings, it uses the context's.
    pub async fn connect(settings: &BaseSettings, pod: &PodSettings) -> Result<Self, Error> {
        let (config, context) = kubeconfig::load(settings, pod.config.context.as_deref()).await?;
        let namespace = pod.namespace.clone().map_or_else(|| config.default_namespace.parse(), Ok)?;
        Ok(Self { client: Arc::new(Mutex::new(log_in(config).await?)), namespace, context })
    }

    /// Reads the kubeconfig again, since a login can expire during a long session.
    pub async fn log_in_again(&self, settings: &BaseSettings) -> Result<(), Error> {
        let (config, _) = kubeconfig::load(settings, self.context.as_deref()).await?;
        let client = log_in(config).await?;
        *lock(&self.client) = client;
        Ok(())
    }

    fn client(&self) -> kube::Client {
        lock(&self.client).clone()
    }

    /// Creates an object, and returns it as it was stored. A field that the server does not know is an error.
    pub async fn create(&self, kind: Kind, object: &Value) -> Result<Value, ApiError> {
        let path = self.path(kind, "", &[("fieldValidation", "Strict")]);
        let action = format!("create a {}", kind.noun());
        for _ in 1..CREATE_ATTEMPTS {
            match self.send(Method::POST, &path, Some(object), &action).await {
                Err(error) if error.status == Some(409) && error.reason.contains("resourcequotas") => {}
                result => return result,
            }
        }
        self.send(Method::POST, &path, Some(object), &action).await
    }

    /// Returns the objects that have all of the labels in `selector`.
    pub async fn list(&self, kind: Kind, selector: &str) -> Result<Vec<Value>, ApiError> {
        let mut objects = Vec::new();
        let mut next_page = String::new();
        loop {
            let query = [("labelSelector", selector), ("limit", LIST_PAGE_SIZE), ("continue", &next_page)];
            let action = format!("list the {}s", kind.noun());
            let mut page = self.send(Method::GET, &self.path(kind, "", &query), None, &action).await?;
            objects.extend(page["items"].as_array_mut().map(std::mem::take).unwrap_or_default());
            match page["metadata"]["continue"].as_str() {
                None | Some("") => return Ok(objects),
                Some(token) => next_page = token.to_owned(),
            }
        }
    }

    /// Returns the object called `name` if there is one, and the version from which to watch it.
    pub async fn find(&self, kind: Kind, name: &ObjectName) -> Result<(Option<Value>, String), ApiError> {
        let path = self.path(kind, "", &[("fieldSelector", &format!("metadata.name={name}"))]);
        let list = self.send(Method::GET, &path, None, &format!("look up the {} {name}", kind.noun())).await?;
        Ok((list["items"].get(0).cloned(), version_of(&list)))
    }

    /// Returns the events of one object since `version`, for up to [`WATCH_DURATION`].
    pub async fn watch(
        &self,
        kind: Kind,
        name: &ObjectName,
        version: &str,
    ) -> Result<impl Stream<Item = Value> + use<>, ApiError> {
        let (selector, seconds) = (format!("metadata.name={name}"), WATCH_DURATION.as_secs().to_string());
        let query =
            [("watch", "1"), ("fieldSelector", &selector), ("resourceVersion", version), ("timeoutSeconds", &seconds)];
        let request =
            async { self.client().request_stream(request(Method::GET, &self.path(kind, "", &query), None)?).await };
        let body = self.finish(request, &format!("watch the {} {name}", kind.noun())).await?;
        let parse = |line: std::io::Result<String>| serde_json::from_str(&line.ok()?).ok();
        Ok(body.lines().scan((), move |(), line| std::future::ready(parse(line))))
    }

    /// Applies a JSON merge patch.
    pub async fn patch(&self, kind: Kind, name: &ObjectName, patch: &Value) -> Result<(), ApiError> {
        let path = self.path(kind, &format!("/{name}"), &[]);
        self.send(Method::PATCH, &path, Some(patch), &format!("update the {} {name}", kind.noun())).await.map(drop)
    }

    /// Deletes an object if it exists, and does not wait until it has gone.
    pub async fn delete(&self, kind: Kind, name: &ObjectName) -> Result<(), ApiError> {
        // With no grace period at all, the scheduler would give the pod's place away before the node has freed it.
        let options = json!({"gracePeriodSeconds": 1, "propagationPolicy": "Background"});
        let path = self.path(kind, &format!("/{name}"), &[]);
        match self.send(Method::DELETE, &path, Some(&options), &format!("delete the {} {name}", kind.noun())).await {
            Err(error) if error.status != Some(404) => Err(error),
            _ => Ok(()),
        }
    }

    /// Starts `command` in a container, and returns the WebSocket that carries its standard streams.
    pub async fn exec(
        &self,
        pod: &ObjectName,
        container: &str,
        command: &[&str],
    ) -> Result<kube::client::Connection, ApiError> {
        let mut query = vec![("container", container), ("stdin", "true"), ("stdout", "true"), ("stderr", "true")];
        query.extend(command.iter().map(|word| ("command", *word)));
        let path = self.path(Kind::Pod, &format!("/{pod}/exec"), &query);
        let request = async { self.client().connect(request(Method::GET, &path, None)?).await };
        self.finish(request, &format!("connect to the pod {pod}")).await
    }

    /// Returns the path of the objects of a kind, followed by `rest` and the query.
    fn path(&self, kind: Kind, rest: &str, query: &[(&str, &str)]) -> String {
        let (group, plural) = match kind {
            Kind::Pod => ("api/v1", "pods"),
            Kind::Claim => ("apis/extensions.agents.x-k8s.io/v1beta1", "sandboxclaims"),
            Kind::Sandbox => ("apis/agents.x-k8s.io/v1beta1", "sandboxes"),
        };
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
        format!("/{group}/namespaces/{}/{plural}{rest}?{query}", self.namespace)
    }

    async fn send(&self, method: Method, path: &str, body: Option<&Value>, action: &str) -> Result<Value, ApiError> {
        self.finish(async { self.client().request(request(method, path, body)?).await }, action).await
    }

    /// Waits for a request, and explains its failure. `action` completes the words "cannot ...".
    async fn finish<T>(&self, request: impl Future<Output = kube::Result<T>>, action: &str) -> Result<T, ApiError> {
        tracing::debug!(action, "a request to the API server");
        let (status, reason) = match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
            Ok(Ok(result)) => return Ok(result),
            Ok(Err(kube::Error::Api(status))) => (Some(status.code), status.message),
            Ok(Err(error)) => (None, innermost_cause(&error)),
            Err(_) => (None, format!("no answer within {} seconds", REQUEST_TIMEOUT.as_secs())),
        };
        let action = format!("{action} in the namespace {}", self.namespace);
        Err(ApiError { action, cure: cure(status, &reason), reason: text::one_line(&reason), status })
    }
}

/// Makes a client, which runs the credential plugin if there is one.
async fn log_in(config: kube::Config) -> Result<kube::Client, String> {
    let client = blocking(move || kube::Client::try_from(config)).await;
    client.map_err(|error| format!("cannot log in to the cluster: {error}; check that 'kubectl auth whoami' works"))
}

/// Returns the resource version of an object or a list.
pub fn version_of(object: &Value) -> String {
    object["metadata"]["resourceVersion"].as_str().unwrap_or_default().to_owned()
}

fn request(method: Method, path: &str, body: Option<&Value>) -> kube::Result<Request<Vec<u8>>> {
    let media_type = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
    let builder = Request::builder().method(method).uri(path).header(CONTENT_TYPE, media_type);
    let builder = builder.header(http::header::USER_AGENT, concat!("vmtool/", env!("CARGO_PKG_VERSION")));
    builder.body(body.map(Value::to_string).unwrap_or_default().into()).map_err(kube::Error::HttpError)
}

/// The outer errors only name the client library's layers.
fn innermost_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), innermost_cause)
}

/// Returns what to do about a failure with this HTTP status and message.
fn cure(status: Option<u16>, reason: &str) -> &'static str {
    let says = |words| reason.contains(words);
    match status {
        None => "check that 'kubectl version' reaches the cluster, and `context` in [kubernetes]",
        Some(401) => "log in to the cluster again",
        Some(403) if says("exceeded quota") => {
            "run fewer sandboxes at once, make them smaller with --cpus, --memory or --disk, or have the quota raised"
        }
        Some(403) if says("failed quota") => "add what it asks for to [kubernetes.resources]",
        Some(403) if says(" cannot ") && says("resource") => {
            "ask for the rights that vmtool's deploy/kubernetes/rbac.yaml lists, or pool-rbac.yaml for a pool"
        }
        Some(404) if says("namespaces") => "create that namespace, or name another",
        Some(404) if says("page not found") || says("could not find the requested resource") => {
            "install agent-sandbox with its extensions at v1beta1, or remove `pool` from [kubernetes]"
        }
        Some(400 | 403 | 422) => {
            "check [kubernetes] and its `pod-template`; 'vmtool kubernetes manifest' shows the result"
        }
        Some(_) => "check the cluster and its node with kubectl, and try again",
    }
}
