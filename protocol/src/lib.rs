//! The JSON-RPC that vmtool speaks, defined once: to clients on stdio, and to the agent in the guest.

pub mod tool;
