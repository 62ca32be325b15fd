//! host_tools
