//! Atomics that are loom's while it checks a model, and the real ones otherwise.
//!
//! Loom's own types cannot be laid out in shared memory. These have the layout of the real ones,
//! and find their counterpart by their address, so loom checks the very code that ships.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::atomic::{self, Ordering};
use zerocopy::{FromBytes, FromZeros};

type Word = loom::sync::atomic::AtomicU64;

thread_local! {
    /// All of loom's threads run on one real thread.
    static WORDS: RefCell<HashMap<usize, Rc<Word>>> = RefCell::default();
}

/// Runs `test` in every interleaving, on a `T` that starts as zeros.
pub fn check<T: FromZeros + Sync + 'static>(test: impl Fn(&'static T) + Send + Sync + 'static) {
    let value: &T = Box::leak(Box::new(T::new_zeroed()));
    let start = std::ptr::from_ref(value).addr();
    loom::model(move || {
        let addresses = (start..start + size_of::<T>()).step_by(size_of::<u32>());
        WORDS.set(addresses.map(|address| (address, Rc::new(Word::new(0)))).collect());
        test(value);
        WORDS.take();
    });
}

pub fn fence(order: Ordering) {
    match WORDS.with_borrow(HashMap::is_empty) {
        true => atomic::fence(order),
        false => loom::sync::atomic::fence(order),
    }
}

/// Loom orders only fences totally, so a sequentially consistent load gets one before it.
fn modelled<T>(real: &T, load: Option<Ordering>) -> Option<Rc<Word>> {
    let word = WORDS.with_borrow(|words| words.get(&std::ptr::from_ref(real).addr()).cloned())?;
    if load == Some(Ordering::SeqCst) {
        fence(Ordering::SeqCst);
    }
    Some(word)
}

macro_rules! modelled {
    ($name:ident, $integer:ty) => {
        #[derive(FromBytes)]
        #[repr(transparent)]
        pub struct $name(atomic::$name);

        impl $name {
            pub fn load(&self, order: Ordering) -> $integer {
                modelled(self, Some(order))
                    .map_or_else(|| self.0.load(order), |word| word.load(order) as $integer)
            }

            pub fn store(&self, value: $integer, order: Ordering) {
                match modelled(self, None) {
                    Some(word) => word.store(value.into(), order),
                    None => self.0.store(value, order),
                }
            }

            pub fn compare_exchange(
                &self,
                old: $integer,
                new: $integer,
                success: Ordering,
                failure: Ordering,
            ) -> Result<$integer, $integer> {
                let Some(word) = modelled(self, None) else {
                    return self.0.compare_exchange(old, new, success, failure);
                };
                let outcome = word.compare_exchange(old.into(), new.into(), success, failure);
                outcome.map(|it| it as $integer).map_err(|it| it as $integer)
            }
        }

        /// For the operations that no model uses.
        impl std::ops::Deref for $name {
            type Target = atomic::$name;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }
    };
}

modelled!(AtomicU32, u32);
modelled!(AtomicU64, u64);
