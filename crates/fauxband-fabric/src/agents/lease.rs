//! A management key protects a port only while its manager keeps using it (14.2.4.2).

/// When the protection ends, if it has been challenged.
#[derive(Clone, Copy, Default)]
pub struct Lease(Option<u64>);

impl Lease {
    /// Starts the countdown, unless it runs already. A lease of 0 seconds is for ever.
    pub fn challenge(&mut self, now: u64, seconds: u16) {
        if seconds != 0 {
            self.0.get_or_insert(now + u64::from(seconds) * 1_000_000_000);
        }
    }

    pub fn renew(&mut self) {
        self.0 = None;
    }

    /// True once.
    pub fn expires(&mut self, now: u64) -> bool {
        self.0.take_if(|end| *end <= now).is_some()
    }
}
