//! PID 1 of the guest.

pub mod tools;
