//! The calls in flight on one connection, so that they can be cancelled.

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

pub struct Calls {
    pub session: Arc<Session>,
    /// Cancels them all when the client goes away.
    pub connection: CancellationToken,
    running: Mutex<HashMap<Value, CancellationToken>>,
}

impl Calls {
    pub fn new(session: Arc<Session>, connection: CancellationToken) -> Self {
        Self { session, connection, running: Mutex::default() }
    }

    /// Serves the current request. `work` must not have been polled yet.
    pub async fn serve<T, F: Future<Output = Result<T, SessionError>>>(
        &self,
        work: impl FnOnce(CancellationToken) -> F,
    ) -> RpcResult<T> {
        let running = || lock(&self.running);
        let (id, cancel) = (request_id(), self.connection.child_token());
        running().insert(id.clone(), cancel.clone());
        let result = work(cancel).await;
        running().remove(&id);
        result.map_err(to_rpc_error)
    }

    pub async fn allow_host(&self, AllowHost { host, scope }: AllowHost) -> RpcResult<()> {
        self.session.network().allow(&host, scope).await.map_err(|error| to_rpc_error(error.into()))
    }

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
