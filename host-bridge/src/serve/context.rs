//! What the JSON-RPC methods of one connection share: the session, and the calls in flight, so that they can be
//! cancelled.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use jsonrpsee::RpcModule;
use jsonrpsee::core::{RegisterMethodError, RpcResult};
use jsonrpsee::types::ErrorObjectOwned;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use vmtool_base::sync::lock;
use vmtool_base::task::blocking;
use vmtool_base::text;
use vmtool_protocol::error::failure;
use vmtool_protocol::server::request_id;
use vmtool_protocol::session::AllowHost;
use vmtool_sandbox::session::{Session, SessionError};

use super::params::{self, UnknownParams};

/// The context of one client's connection.
pub struct RpcContext {
    pub session: Arc<Session>,
    /// Cancelled when the client goes away, which cancels all of its calls.
    pub connection: CancellationToken,
    /// The calls that go on after their requests have been answered.
    pub background: TaskTracker,
    pub unknown_params: UnknownParams,
    /// The token that cancels each call in flight, by its request's id.
    running: Arc<Mutex<HashMap<Value, CancellationToken>>>,
}

impl RpcContext {
    pub fn new(session: Arc<Session>, connection: CancellationToken) -> Self {
        let (background, unknown_params) = Default::default();
        Self { session, connection, background, unknown_params, running: Arc::default() }
    }

    /// Returns a future that runs `work` for the current request, with a token that `cancel` triggers for that request's id.
    ///
    /// Nothing may be awaited before this, or a `cancel` that follows at once could miss the request.
    pub fn serve<T, F: Future<Output = Result<T, SessionError>>, W: FnOnce(CancellationToken) -> F>(
        &self,
        work: W,
    ) -> impl Future<Output = RpcResult<T>> + use<T, F, W> {
        let (running, id, cancel) = (self.running.clone(), request_id(), self.connection.child_token());
        lock(&running).insert(id.clone(), cancel.clone());
        async move {
            let result = work(cancel).await;
            lock(&running).remove(&id);
            result.map_err(to_rpc_error)
        }
    }

    /// Applies the client's rule to the parameters that `method` does not have.
    pub fn check_unknown(&self, method: &str, unknown: &[String]) -> RpcResult<()> {
        self.unknown_params.check(method, unknown, |notice| self.session.notify(notice))
    }

    pub async fn allow_host(&self, AllowHost { host, scope }: AllowHost) -> RpcResult<()> {
        self.session.network().allow(&host, scope).await.map_err(|error| to_rpc_error(error.into()))
    }

    /// Cancels the request `id`, if it is still running.
    pub fn cancel(&self, id: &Value) {
        if let Some(call) = lock(&self.running).get(id) {
            call.cancel();
        }
    }
}

fn to_rpc_error(error: SessionError) -> ErrorObjectOwned {
    tracing::debug!(kind = ?error.kind(), "a request has failed");
    failure(error.kind(), text::describe(&error))
}

/// A set of methods whose parameters are parsed and checked in the same way.
pub struct Methods(pub RpcModule<RpcContext>);

impl Methods {
    /// Adds a method. Its future is first polled in the order in which the requests arrive.
    pub fn add<P: DeserializeOwned + Send, T: Serialize + Clone + 'static, F: Future<Output = RpcResult<T>> + Send>(
        &mut self,
        name: &'static str,
        answer: impl Fn(Arc<RpcContext>, P) -> F + Clone + Send + Sync + 'static,
    ) -> Result<(), RegisterMethodError> {
        let method = move |params, context: Arc<RpcContext>, _| {
            let answer = answer.clone();
            async move {
                let (params, unknown) = params::parse(&params)?;
                context.check_unknown(name, &unknown)?;
                answer(context, params).await
            }
        };
        self.0.register_async_method(name, method).map(drop)
    }

    /// Like [`Self::add`], for a method that also gets a clone of `state`.
    pub fn add_with<S, P, T, F>(
        &mut self,
        name: &'static str,
        state: &S,
        answer: impl Fn(S, Arc<RpcContext>, P) -> F + Clone + Send + Sync + 'static,
    ) -> Result<(), RegisterMethodError>
    where
        S: Clone + Send + Sync + 'static,
        P: DeserializeOwned + Send,
        T: Serialize + Clone + 'static,
        F: Future<Output = RpcResult<T>> + Send,
    {
        let state = state.clone();
        self.add(name, move |context, params| answer(state.clone(), context, params))
    }

    /// Like [`Self::add`], for a method that blocks. It sees the audit log as it is at the request.
    pub fn add_blocking<P: DeserializeOwned + Send + 'static>(
        &mut self,
        name: &'static str,
        answer: fn(&Session, P) -> RpcResult<Value>,
    ) -> Result<(), RegisterMethodError> {
        self.add(name, move |context, params| async move {
            context.session.flush_audit_log().await;
            blocking(move || answer(&context.session, params)).await
        })
    }
}
