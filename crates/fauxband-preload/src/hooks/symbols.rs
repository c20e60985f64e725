//! Keeps the memory hooks from being overwritten.
//!
//! Libraries that cache registrations learn of unmapped memory by finding `munmap` and its kin with
//! `dlsym`, and overwriting their code with a jump. If they found ours, devices could no longer be
//! mapped, and they would miss what the C library unmaps by itself. So that search gives what it
//! would without this library, and the hooks stay in front of the patched functions.

use crate::next;
use libc::{c_char, c_void};
use std::arch::naked_asm;
use std::ffi::CStr;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

const PATCHED: [&CStr; 7] =
    [c"mmap", c"mmap64", c"munmap", c"mremap", c"madvise", c"shmdt", c"syscall"];

/// Every glibc has `dlsym` under its first version for the architecture.
const FIRST_VERSION: &CStr =
    if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };

/// Ends in a jump, because the real one goes by its return address to know who asks.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        "push rdi", "push rsi", "push rax",
        "call {choose}",
        "pop rcx", "pop rsi", "pop rdi",
        "jmp rax",
        choose = sym choose,
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        "stp x0, x1, [sp, #-32]!", "str x30, [sp, #16]",
        "bl {choose}",
        "mov x16, x0",
        "ldr x30, [sp, #16]", "ldp x0, x1, [sp], #32",
        "br x16",
        choose = sym choose,
    );
}

unsafe extern "C" fn choose(handle: *mut c_void, name: *const c_char) -> Dlsym {
    // SAFETY: `dlsym` takes a string.
    if unsafe { is_one_of(&[c"munmap"], name) } {
        crate::unmapping::note_search(handle == libc::RTLD_NEXT);
    }
    // SAFETY: as above.
    if handle == libc::RTLD_DEFAULT && unsafe { is_one_of(&PATCHED, name) } {
        past_the_hooks
    } else {
        real()
    }
}

/// Calls no function of the C library's: a sanitizer asks for those before they work.
unsafe fn is_one_of(names: &[&CStr], name: *const c_char) -> bool {
    names.iter().any(|patched| {
        let mut bytes = patched.to_bytes_with_nul().iter().enumerate();
        // SAFETY: by the caller. It stops at the first difference, so at the end of either string.
        bytes.all(|(index, &byte)| unsafe { name.cast::<u8>().add(index).read_volatile() } == byte)
    })
}

fn real() -> Dlsym {
    static ADDRESS: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
    // SAFETY: the strings end with zeros, and this is the type of the function that they name.
    unsafe {
        if ADDRESS.load(Relaxed).is_null() {
            let found = libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), FIRST_VERSION.as_ptr());
            ADDRESS.store(found, Relaxed);
        }
        std::mem::transmute::<*mut c_void, Dlsym>(ADDRESS.load(Relaxed))
    }
}

unsafe extern "C" fn past_the_hooks(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the arguments are the program's own.
    let (behind, first) = unsafe { (real()(libc::RTLD_NEXT, name), real()(handle, name)) };
    let is_ours = next::library_of(first) == next::library_of(choose as *const c_void);
    if is_ours { behind } else { first }
}
