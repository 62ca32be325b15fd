//! What the JSON-RPC methods of one connection share: the session, and the calls in flight, so that they can be
//! cancelled.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use jsonrpsee::core::RpcResult;
use jsonrpsee::types::ErrorObjectOwned;
use serde_json::Value;
use tokio_util::sync::CancellationToken;
use vmtool_base::sync::lock;
use vmtool_base::text;
use vmtool_protocol::error::failure;
use vmtool_protocol::server::request_id;
use vmtool_protocol::session::AllowHost;
use vmtool_sandbox::session::{Session, SessionError};

/// The context of one client's connection.
pub struct RpcContext {
    pub session: Arc<Session>,
    /// Cancelled when the client goes away, which cancels all of its calls.
    pub connection: CancellationToken,
    /// The token that cancels each call in flight, by its request's id.
    running: Mutex<HashMap<Value, CancellationToken>>,
}

impl RpcContext {
    pub fn new(session: Arc<Session>, connection: CancellationToken) -> Self {
        Self { session, connection, running: Mutex::default() }
    }

    /// Runs `work` for the current request, with a token that `cancel` triggers for that request's id.
    ///
    /// Nothing may be awaited before this, or a `cancel` that follows at once could miss the request.
    pub async fn serve<T, F: Future<Output = Result<T, SessionError>>>(
        &self,
        work: impl FnOnce(CancellationToken) -> F,
    ) -> RpcResult<T> {
        let running = || lock(&self.running);
        let id = request_id();
        let cancel = self.connection.child_token();
        running().insert(id.clone(), cancel.clone());
        let result = work(cancel).await;
        running().remove(&id);
        result.map_err(to_rpc_error)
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
