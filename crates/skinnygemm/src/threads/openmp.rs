//! The threads of an OpenMP runtime that the process uses anyway, such as PyTorch's.
//!
//! Those spin for a long while after each of its operations, so threads of our own would have to fight them for cores.
//! But a team waits for every member, also for one that has lost its core. After such a wait it is left alone for a
//! while.

use std::ffi::{c_int, c_uint, c_void};
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use libloading::os::unix::{Library, RTLD_LAZY};

/// Longer than a thread takes to wake, and shorter than a turn of the scheduler.
const LONG_WAIT: Duration = Duration::from_micros(800);
/// The team then rests for this many times the wait, which bounds the share of time that is lost.
const REST_FACTOR: u32 = 30;
const LONGEST_REST: Duration = Duration::from_secs(1);

/// GCC's interface, which LLVM's and Intel's runtimes have too.
pub(super) struct OpenMp {
    parallel: unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint),
    most_threads: unsafe extern "C" fn() -> c_int,
    seat: unsafe extern "C" fn() -> c_int,
    adopted: Instant,
    /// In microseconds since then.
    rests_until: AtomicU64,
}

static ADOPTED: OnceLock<OpenMp> = OnceLock::new();
/// GCC's runtime waits for ever for threads that a fork has left behind.
static FORKED: AtomicBool = AtomicBool::new(false);

extern "C" fn note_fork() {
    FORKED.store(true, SeqCst);
}

/// Whether the process has called `exec` since it was forked, by the flag `PF_FORKNOEXEC` in field 9 of its status.
fn is_fresh_process() -> Option<bool> {
    let status = std::fs::read_to_string("/proc/self/stat").ok()?;
    let flags: u64 = status.rsplit_once(')')?.1.split_whitespace().nth(6)?.parse().ok()?;
    Some(flags & 0x40 == 0)
}

/// From now on, runs CPU kernels on the OpenMP runtime that a loaded `library` is linked to. Does nothing if it has
/// none, if `SKINNYGEMM_THREADS` is set, or in a forked child.
pub fn adopt_openmp(library: &Path) {
    if super::setting().is_some() || is_fresh_process() != Some(true) {
        return;
    }
    // SAFETY: a library that is loaded already runs no code, and it is never closed. The signatures are libgomp's, and
    // the handler only stores to an atomic.
    unsafe {
        let Ok(library) = Library::open(Some(library), RTLD_LAZY | libc::RTLD_NOLOAD) else { return };
        let library: &Library = Box::leak(Box::new(library));
        if let (Ok(parallel), Ok(most_threads), Ok(seat)) =
            (library.get("GOMP_parallel"), library.get("omp_get_max_threads"), library.get("omp_get_thread_num"))
        {
            libc::pthread_atfork(None, None, Some(note_fork));
            let _ = ADOPTED.set(OpenMp {
                parallel: *parallel,
                most_threads: *most_threads,
                seat: *seat,
                adopted: Instant::now(),
                rests_until: 0.into(),
            });
        }
    }
}

impl OpenMp {
    pub(super) fn get() -> Option<&'static Self> {
        ADOPTED.get().filter(|_| !FORKED.load(SeqCst))
    }

    pub(super) fn threads(&self) -> usize {
        // SAFETY: it reads a setting.
        unsafe { (self.most_threads)() }.max(1) as usize
    }

    pub(super) fn is_prompt(&self) -> bool {
        self.adopted.elapsed().as_micros() as u64 >= self.rests_until.load(Relaxed)
    }

    /// Calls `work`, which must not panic, on every thread of the caller's team, with its number.
    pub(super) fn run(&self, work: &(dyn Fn(usize) + Sync)) {
        extern "C" fn member(work: *mut c_void) {
            // SAFETY: it is the address of `timed` below, which outlives the team.
            unsafe { (*work.cast::<&(dyn Fn() + Sync)>())() }
        }
        let (start, own) = (Instant::now(), OnceLock::new());
        let mut timed: &(dyn Fn() + Sync) = &|| {
            // SAFETY: it reads a number of the thread.
            let seat = unsafe { (self.seat)() } as usize;
            let start = (seat == 0).then(Instant::now);
            work(seat);
            start.map(|start| own.set(start.elapsed()));
        };
        // SAFETY: the zeros ask for the usual team, and for no binding to cores.
        unsafe { (self.parallel)(member, (&raw mut timed).cast(), 0, 0) };
        let own = own.get().copied().unwrap_or_default();
        if let Some(rest) = rest_after(own, start.elapsed().saturating_sub(own)) {
            self.rests_until.store((self.adopted.elapsed() + rest).as_micros() as u64, Relaxed);
        }
    }
}

/// How long the team is left alone, if the caller worked for `own` and then had to `wait` for it.
fn rest_after(own: Duration, wait: Duration) -> Option<Duration> {
    (wait > LONG_WAIT.max(own)).then(|| LONGEST_REST.min(wait * REST_FACTOR))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_team_rests_after_a_wait_that_is_long_beside_the_work() {
        let rest = |own, wait| rest_after(Duration::from_micros(own), Duration::from_micros(wait));
        assert_eq!(rest(10, 500), None);
        assert_eq!(rest(9000, 4000), None);
        assert_eq!(rest(10, 4000), Some(Duration::from_millis(120)));
        assert_eq!(rest(10, 900_000), Some(Duration::from_secs(1)));
    }
}
