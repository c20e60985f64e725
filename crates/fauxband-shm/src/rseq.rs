//! Copies by the CPU that can be cancelled while their thread is stopped.
//!
//! Every store is in a restartable sequence (`rseq(2)`) that begins by checking a word. The kernel
//! sends a thread that loses its CPU inside one back to that check. So once the word has changed,
//! a thread that is not running stores nothing more.

use std::sync::atomic::AtomicU64;

/// Where glibc, from 2.35 on, keeps each thread's `struct rseq`, from the thread pointer.
#[derive(Clone, Copy)]
pub struct Rseq(isize);

/// The calling thread's registered `struct rseq`.
#[derive(Clone, Copy)]
pub struct ThreadRseq(*mut u8);

impl Rseq {
    /// `None` where the C library or the kernel has none, and on other CPUs than x86-64.
    pub fn locate() -> Option<Self> {
        // SAFETY: the names end with zeros, and glibc exports constants of these types by them.
        unsafe {
            let [size, offset] = [c"__rseq_size", c"__rseq_offset"]
                .map(|name| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()));
            if size.is_null() || offset.is_null() {
                libc::dlerror();
                return None;
            }
            (*size.cast::<u32>() != 0).then(|| Self(*offset.cast()))
        }
    }

    #[inline]
    pub fn of_this_thread(self) -> Option<ThreadRseq> {
        const CPU_ID: usize = 4;
        let area = arch::thread_pointer()?.wrapping_offset(self.0);
        // SAFETY: every thread has the struct. Its `cpu_id` is negative unless it is registered.
        (unsafe { area.add(CPU_ID).cast::<i32>().read_volatile() } >= 0).then_some(ThreadRseq(area))
    }
}

impl ThreadRseq {
    /// Copies for as long as `word` holds `expected`, and returns whether that was to the end.
    /// Up to a cache line is stored word by word, in order.
    ///
    /// # Safety
    /// As for `ptr::copy`, except that other processes may use both sides meanwhile.
    #[inline(always)]
    pub unsafe fn copy(
        self,
        from: *const u8,
        to: *mut u8,
        length: usize,
        (word, expected): (&AtomicU64, u64),
    ) -> bool {
        // SAFETY: by the caller, and the struct is this thread's.
        unsafe { arch::copy(self.0, from, to, length, (word.as_ptr(), expected)) }
    }
}

#[cfg(all(target_arch = "x86_64", not(miri)))]
mod arch {
    use std::arch::asm;

    const CACHE_LINE: usize = 64;

    #[inline]
    pub fn thread_pointer() -> Option<*mut u8> {
        let pointer;
        // SAFETY: the psABI has the thread pointer point at itself.
        unsafe { asm!("mov {}, fs:0", out(reg) pointer, options(nostack, pure, readonly)) };
        Some(pointer)
    }

    /// Runs some instructions unless the word has changed, and gives whether they ran to their end.
    /// The sequence ends with the last, so a single store that was made is never made again.
    macro_rules! checked {
        ($area:expr, $check:expr, $instruction:expr, $($operands:tt)*) => {{
            let seen: u64;
            asm!(
                // struct rseq_cs: version and flags, start_ip, post_commit_offset, abort_ip.
                ".pushsection .data.rel.ro, \"aw\"",
                ".balign 32",
                "6: .quad 0, 3f, 4f - 3f, 2f",
                ".popsection",
                "jmp 2f",
                // RSEQ_SIG, as the operand of an instruction that traps.
                ".byte 0x0f, 0xb9, 0x3d, 0x53, 0x30, 0x05, 0x53",
                "2: lea {seen}, [rip + 6b]",
                "mov [{area} + 8], {seen}",
                "3: mov {seen}, [{word}]",
                "cmp {seen}, {expected}",
                "jne 4f",
                $instruction,
                "4:",
                area = in(reg) $area,
                word = in(reg) $check.0,
                expected = in(reg) $check.1,
                seen = out(reg) seen,
                $($operands)*,
                options(nostack),
            );
            seen == $check.1
        }};
    }

    /// As glibc's `memcpy` chooses: `rep movsb` is slow to start, and slow throughout without ERMS.
    #[inline(always)]
    fn prefers_vectors(length: usize) -> bool {
        is_x86_feature_detected!("avx2") && (length < 4096 || !is_x86_feature_detected!("ermsb"))
    }

    /// For at least one vector. A restart may store the last few vectors again.
    #[target_feature(enable = "avx2")]
    unsafe fn copy_vectors(
        area: *mut u8,
        from: *const u8,
        to: *mut u8,
        length: usize,
        check: (*mut u64, u64),
    ) -> bool {
        const VECTOR: usize = 32;
        // Copies so many vectors at a time, from `$at` for as long as they start before `$end`.
        macro_rules! run {
            ($at:expr, $end:expr, $($number:literal)+) => {
                checked!(area, check,
                    concat!(
                        "5: cmp {at}, {end}\n jge 4f\n",
                        $("vmovdqu ymm", $number, ", [{from} + {at} + 32 * ", $number, "]\n",)+
                        $("vmovdqu [{to} + {at} + 32 * ", $number, "], ymm", $number, "\n",)+
                        "add {at}, {step}\n jmp 5b",
                    ),
                    at = inout(reg) $at, end = in(reg) $end, from = in(reg) from, to = in(reg) to,
                    step = const VECTOR * [$($number),+].len(),
                    out("ymm0") _, out("ymm1") _, out("ymm2") _, out("ymm3") _)
            };
        }
        let (mut first, mut last) = (0_isize, (length - VECTOR) as isize);
        let (mut aligned, end) = ((VECTOR - to as usize % VECTOR) as isize, last);
        // SAFETY: by the caller, and each vector starts no later than the last.
        unsafe {
            let is_done = run!(first, 1_isize, 0)
                && run!(aligned, end - 3 * VECTOR as isize, 0 1 2 3)
                && run!(aligned, end, 0)
                && run!(last, end + 1, 0);
            _ = (first, aligned, last);
            std::arch::x86_64::_mm256_zeroupper();
            is_done
        }
    }

    #[inline(always)]
    pub unsafe fn copy(
        area: *mut u8,
        mut from: *const u8,
        mut to: *mut u8,
        mut length: usize,
        check: (*mut u64, u64),
    ) -> bool {
        macro_rules! each {
            ($unit:ty, $load:literal, $store:literal) => {
                while length >= size_of::<$unit>() {
                    let value: u64;
                    asm!($load, value = out(reg) value, from = in(reg) from, options(nostack));
                    if !checked!(area, check, $store, to = in(reg) to, value = in(reg) value) {
                        return false;
                    }
                    (from, to) = (from.add(size_of::<$unit>()), to.add(size_of::<$unit>()));
                    length -= size_of::<$unit>();
                }
            };
        }
        // SAFETY: by the caller. An interrupted `rep` has its progress in its registers.
        unsafe {
            if length > CACHE_LINE && prefers_vectors(length) {
                return copy_vectors(area, from, to, length, check);
            } else if length > CACHE_LINE {
                return checked!(area, check, "rep movsb",
                    inout("rsi") from => _, inout("rdi") to => _, inout("rcx") length => _);
            }
            each!(u64, "mov {value}, [{from}]", "mov [{to}], {value}");
            each!(u32, "mov {value:e}, [{from}]", "mov [{to}], {value:e}");
            each!(u16, "movzx {value:e}, word ptr [{from}]", "mov [{to}], {value:x}");
            each!(u8, "movzx {value:e}, byte ptr [{from}]", "mov [{to}], {value:l}");
        }
        true
    }
}

#[cfg(not(all(target_arch = "x86_64", not(miri))))]
mod arch {
    pub fn thread_pointer() -> Option<*mut u8> {
        None
    }

    pub unsafe fn copy(_: *mut u8, _: *const u8, _: *mut u8, _: usize, _: (*mut u64, u64)) -> bool {
        unreachable!("without a thread pointer there is no `ThreadRseq`")
    }
}

#[cfg(all(test, target_arch = "x86_64", not(miri)))]
mod tests {
    use super::*;
    use std::sync::atomic::Ordering::SeqCst;

    fn rseq() -> ThreadRseq {
        Rseq::locate().and_then(Rseq::of_this_thread).expect("glibc 2.35 or later, with rseq")
    }

    #[test]
    fn every_length_is_copied_exactly_unless_the_word_has_changed() {
        let (source, word) = (Vec::from_iter((1..=251_u8).cycle().take(5000)), AtomicU64::new(7));
        let cases =
            (1..400).chain([4095, 4096, 4999]).flat_map(|length| [(length, 7), (length, 8)]);
        for ((length, expected), skip) in
            cases.flat_map(|case| (0..32).map(move |skip| (case, skip)))
        {
            let mut target = [0; 5032];
            // SAFETY: both sides are long enough.
            let is_done = unsafe {
                rseq().copy(source.as_ptr(), target[skip..].as_mut_ptr(), length, (&word, expected))
            };
            let copied = if expected == 7 { length } else { 0 };
            assert_eq!(is_done, expected == 7);
            assert_eq!(
                target,
                *[&vec![0; skip], &source[..copied], &vec![0; 5032 - skip - copied]].concat()
            );
        }
    }

    /// The copy faults on a closed page, and the handler opens it: an interruption at a known byte.
    #[test]
    fn an_interrupted_copy_goes_on_or_ends_as_the_word_says() {
        const PAGE: usize = 4096;
        static WORD: AtomicU64 = AtomicU64::new(0);
        static NEXT: AtomicU64 = AtomicU64::new(0);
        unsafe extern "C" fn open(_: i32, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
            WORD.store(NEXT.load(SeqCst), SeqCst);
            // SAFETY: the fault is on the test's own page.
            unsafe {
                let page = (*info).si_addr().map_addr(|address| address & !(PAGE - 1));
                libc::mprotect(page, PAGE, libc::PROT_READ | libc::PROT_WRITE);
            }
        }
        for (next, last_byte) in [(0, 9), (1, 0)] {
            NEXT.store(next, SeqCst);
            // SAFETY: the mapping is the test's own, and the handler goes after one signal.
            unsafe {
                let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
                let to = libc::mmap(std::ptr::null_mut(), 2 * PAGE, libc::PROT_NONE, flags, -1, 0);
                libc::mprotect(to, PAGE, libc::PROT_READ | libc::PROT_WRITE);
                let mut action: libc::sigaction = std::mem::zeroed();
                action.sa_sigaction = open as *const () as usize;
                action.sa_flags = libc::SA_SIGINFO | libc::SA_RESETHAND;
                libc::sigaction(libc::SIGSEGV, &action, std::ptr::null_mut());
                let is_done = rseq().copy([9; 2 * PAGE].as_ptr(), to.cast(), 2 * PAGE, (&WORD, 0));
                let ends = [0, PAGE, 2 * PAGE - 1].map(|at| to.cast::<u8>().add(at).read());
                assert_eq!((is_done, ends), (next == 0, [9, last_byte, last_byte]));
            }
        }
    }
}
