//! Real, unmodified programs run against the built `fauxband`: a file per client family.

#[macro_use]
mod harness;

mod bystanders;
mod checker;
mod devinfo;
mod fabrics;
mod perftest;
mod pingpong;
mod pyverbs;
mod refusals;
mod run;
