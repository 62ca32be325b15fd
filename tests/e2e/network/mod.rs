//! The guest's network, against servers on loopback. Rules about addresses are tested where they are decided.

mod localhost;
mod ports;
mod rules;
mod secrets;
mod server_name;
mod slow;
mod unused_secrets;
