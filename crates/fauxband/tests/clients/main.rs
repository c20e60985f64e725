//! Real, unmodified programs run against the built `fauxband`: a file per client family.

#[macro_use]
mod harness;

mod adapters;
mod administration;
mod bystanders;
mod captures;
mod checker;
mod connections;
mod devinfo;
mod devx;
mod diags;
mod discovery;
mod ethernet;
mod explanations;
mod fabrics;
mod faults;
mod fio;
mod late;
mod libfabric;
mod link_faults;
mod manual;
mod memory;
mod monitoring;
mod mpi;
mod multicast;
mod network;
mod opensm;
mod perftest;
mod pingpong;
mod pinning;
mod privileges;
mod pyverbs;
mod qperf;
mod rdmacm_utils;
mod refusals;
mod roce;
mod run;
mod scenarios;
mod sysfs;
mod topologies;
mod traffic;
mod transports;
mod ucx;
mod umad;
mod warnings;
