//! What tells the processes of root's fabric that have become another user from strangers.

use rustix::io::{Errno, retry_on_intr};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

pub const SECRET_VARIABLE: &str = "FAUXBAND_SECRET";
/// In the directory of a fabric that has one. Only root can read it.
pub const SECRET_FILE: &str = "secret";

/// In hexadecimal digits, as the variable and the file hold it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Secret(pub [u8; 32]);

impl Secret {
    pub fn generate() -> Result<Self, Errno> {
        let mut random = [0; 32];
        // So few bytes come whole.
        retry_on_intr(|| getrandom(&mut random, GetRandomFlags::empty()))?;
        Ok(Self(random.map(|byte| b"0123456789abcdef"[usize::from(byte % 16)])))
    }

    pub fn parse(text: &[u8]) -> Option<Self> {
        text.try_into().ok().map(Self)
    }

    /// Takes as long wherever they differ.
    pub fn matches(&self, other: &Self) -> bool {
        let pairs = self.0.iter().zip(&other.0);
        pairs.fold(0, |difference, (a, b)| std::hint::black_box(difference | (a ^ b))) == 0
    }
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Secret")
    }
}
