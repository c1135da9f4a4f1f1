//! Every end-to-end test, in one binary because linking is slow. `cargo lab test` runs them.

mod agent_check;
mod agent_handover;
mod agent_metrics;
mod agent_node;
mod agent_requests;
mod agent_support;
mod chart;
mod check_host;
mod check_proxy;
mod check_rules;
mod cleanup;
mod conformance;
mod discovery;
mod fleet;
mod handover;
mod handover_faults;
mod inspect;
mod lab;
mod prometheus;
mod restore;
mod routes;
mod scenes;
mod signals;
mod stock_switch;
mod verify;
