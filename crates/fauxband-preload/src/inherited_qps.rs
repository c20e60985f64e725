//! Tells the daemon of a post to a QP that was inherited across `fork`. The child has only a copy
//! of the rings, so nothing else would ever show it.

use crate::queues::Queue;
use crate::{KeptErrno, attachment, connection, errno_of, inside, settings};
use fauxband_protocol::Request;
use fauxband_wire::Errno;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Whether this process or an ancestor has forked after using a device.
static HAS_FORKED_ATTACHED: AtomicBool = AtomicBool::new(false);
/// Whether this process may have inherited QPs, and has yet to report a post to one.
static IS_WATCHING: AtomicBool = AtomicBool::new(false);

/// At load.
pub fn prepare_for_forks() {
    extern "C" fn before() {
        HAS_FORKED_ATTACHED.fetch_or(attachment::current().is_some(), Relaxed);
    }
    extern "C" fn in_child() {
        IS_WATCHING.store(HAS_FORKED_ATTACHED.load(Relaxed), Relaxed);
    }
    // SAFETY: the handlers are in a library that is never unloaded.
    unsafe { libc::pthread_atfork(Some(before), None, Some(in_child)) };
}

/// Before the post, since another thread may destroy the QP as soon as that completes.
#[inline]
pub fn note_post((_, slot): Queue) {
    if IS_WATCHING.load(Relaxed)
        && attachment::current().is_none_or(|it| it.engine().own_qp_state(slot).is_none())
    {
        report(slot);
    }
}

#[cold]
#[inline(never)]
fn report(slot: u32) {
    let _errno = KeptErrno::new();
    _ = inside(|| {
        let settings = settings::get().filter(|_| IS_WATCHING.swap(false, Relaxed));
        let settings = settings.ok_or(Errno::ENODEV)?;
        let request = Request::PostedToInherited { node: settings.node(), slot };
        connection::open(settings)?.ask(&request).map_err(errno_of)
    });
}
