//! Fails a post or a poll that a fault is aimed at, as its provider would have.

use crate::{attachment, inside};
use fauxband_engine::injection::QueueVerb;
use fauxband_wire::libibverbs::{Qp, QpEx};
use std::ffi::c_int;

/// What an entry of libibverbs is to a fault. Each takes an object and at most two more words.
#[derive(Clone, Copy)]
pub enum Failable {
    /// It takes a list of requests, and the place for the first that was not posted.
    List(QueueVerb),
    /// `ibv_wr_complete`.
    Batch,
    Poll,
    /// It gives an errno, and has nothing to undo.
    Plain(QueueVerb),
    Never,
}

impl Failable {
    /// Returns the call's result if it is not to be made.
    ///
    /// # Safety
    /// The arguments are those of a call of this kind.
    #[inline(always)]
    pub unsafe fn intercept(self, object: u64, second: usize, third: usize) -> Option<c_int> {
        if matches!(self, Self::Never) || !attachment::current()?.engine().may_fail_calls() {
            return None;
        }
        // SAFETY: by the caller.
        unsafe { self.fail(object, second, third) }
    }

    #[cold]
    unsafe fn fail(self, object: u64, second: usize, third: usize) -> Option<c_int> {
        let verb = match self {
            Self::List(verb) | Self::Plain(verb) => verb,
            Self::Batch => QueueVerb::PostSend,
            Self::Poll => QueueVerb::Poll,
            Self::Never => return None,
        };
        let is_on_qp = matches!(verb, QueueVerb::PostSend | QueueVerb::PostReceive);
        // SAFETY: by the caller, those verbs are given an `ibv_qp`.
        let slot = is_on_qp.then(|| unsafe { (*(object as *const Qp)).handle });
        let errno =
            inside(|| Ok(attachment::current().and_then(|it| it.engine().fail_call(verb, slot))));
        let errno = errno.ok()??.0;
        match self {
            // SAFETY: by the caller. Providers write there without looking.
            Self::List(_) if third != 0 => unsafe { *(third as *mut usize) = second },
            // SAFETY: by the caller, it is an `ibv_qp_ex` between `wr_start` and `wr_complete`.
            Self::Batch => unsafe {
                let abort = (*(object as *const QpEx)).wr_abort as usize;
                std::mem::transmute::<usize, unsafe extern "C" fn(u64)>(abort)(object);
            },
            Self::Poll => return Some(-errno),
            _ => {}
        }
        Some(errno)
    }
}
