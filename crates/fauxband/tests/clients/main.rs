//! Real, unmodified programs run against the built `fauxband`: a file per client family.

#[macro_use]
mod harness;

mod administration;
mod bystanders;
mod checker;
mod devinfo;
mod diags;
mod discovery;
mod fabrics;
mod mpi;
mod multicast;
mod network;
mod opensm;
mod perftest;
mod pingpong;
mod pyverbs;
mod refusals;
mod run;
mod sysfs;
mod topologies;
mod traffic;
mod ucx;
mod umad;
