//! What a fabric is made of: hosts, adapters, switches and cables. No I/O.

mod model;

pub use model::*;
