//! The one place that lists the adapters.

use fauxband_transport::adapter::{Driver, Model};

pub const DEFAULT_MODEL: &str = "connectx6";

pub fn models() -> impl Iterator<Item = &'static Model> {
    fauxband_mlx5::MODELS.iter()
}

/// A driver, with its firmware, for one adapter of the named model.
pub fn driver(model: &str) -> Option<Box<dyn Driver>> {
    let model = fauxband_mlx5::MODELS.iter().find(|known| known.name == model)?;
    Some(Box::new(fauxband_mlx5::Mlx5Driver::new(model)))
}

/// Calls a function of the `QueueFormat` that a context's tag names.
macro_rules! in_format {
    ($context:expr, $function:ident($($argument:expr),*)) => {{
        use fauxband_transport::adapter::QueueFormat;
        match $context.format {
            fauxband_mlx5::Mlx5Format::TAG => fauxband_mlx5::Mlx5Format::$function($($argument),*),
            _ => Err(fauxband_transport::fault::Fault::QueueBroken.into()),
        }
    }};
}
pub(crate) use in_format;
