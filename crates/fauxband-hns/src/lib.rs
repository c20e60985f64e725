//! HiSilicon's HIP08 and HIP09: the formats of their queues, and Linux's driver for them.

mod abi;
mod driver;
mod models;
mod queues;

pub use driver::HnsDriver;
pub use models::MODELS;
pub use queues::HnsFormat;
