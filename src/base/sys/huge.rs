//! Huge pages for a mapped file that is already in the page cache.
//!
//! A file that was just written or copied is cached in small pages, whatever its next reader asks for, and weights
//! stream from those up to a third slower. Linux can replace them, at the price of copying each once. The result stays
//! in the page cache, for later processes too.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

/// Since Linux 6.1. The `libc` crate has it for glibc only.
const MADV_COLLAPSE: i32 = 25;
const HUGE_PAGE: usize = 2 << 20;
/// Smaller files are not worth a thread.
const LEAST_BYTES: usize = 64 << 20;

/// A thread that goes through a mapping once. Dropping it stops it.
pub(super) struct Collapser {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
    process: u32,
}

impl Collapser {
    pub fn start(address: usize, len: usize) -> Option<Self> {
        if len < LEAST_BYTES {
            return None;
        }
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = Arc::clone(&stop);
        let work = move || {
            let pages = address.div_ceil(HUGE_PAGE)..(address + len) / HUGE_PAGE;
            pages.take_while(|_| !stopped.load(Relaxed)).all(|page| collapse(page * HUGE_PAGE));
        };
        let thread = thread::Builder::new().name("hearth-pages".into()).spawn(work).ok()?;
        Some(Self { stop, thread: Some(thread), process: std::process::id() })
    }
}

/// Collapses one huge page's worth unless that would read the disk, and says whether to go on.
fn collapse(address: usize) -> bool {
    // One byte for each small page. Where those are larger than 4 KiB, the rest keep their value.
    let mut resident = [1u8; HUGE_PAGE / 4096];
    let start = std::ptr::without_provenance_mut(address);
    // SAFETY: `resident` has room for the answer, and the range itself is not touched.
    if unsafe { libc::mincore(start, HUGE_PAGE, resident.as_mut_ptr()) } != 0 {
        return false;
    }
    if resident.iter().any(|page| page & 1 == 0) {
        return true;
    }
    // SAFETY: this advice changes where bytes are kept, and never what they are.
    let status = unsafe { libc::madvise(start, HUGE_PAGE, MADV_COLLAPSE) };
    // Anything but a busy page means that the system cannot do it, or has no memory to spare.
    status == 0 || std::io::Error::last_os_error().raw_os_error() == Some(libc::EAGAIN)
}

impl Drop for Collapser {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        let Some(thread) = self.thread.take() else { return };
        match self.process == std::process::id() {
            true => drop(thread.join()),
            // After a fork the thread does not exist.
            false => std::mem::forget(thread),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::Mapping;
    use super::*;
    use std::os::unix::fs::FileExt;

    #[test]
    fn a_file_reads_the_same_meanwhile_and_can_be_dropped_at_any_time() {
        let file = tempfile::tempfile().unwrap();
        let marks = (0..LEAST_BYTES + HUGE_PAGE).step_by(300_007);
        marks.clone().for_each(|at| file.write_all_at(&at.to_le_bytes(), at as u64).unwrap());
        for reads in [0, 3, 0] {
            let mapping = Mapping::map(&file).unwrap();
            mapping.populate(0..mapping.len());
            mapping.collapse_small_pages();
            for _ in 0..reads {
                assert!(marks.clone().all(|at| mapping[at..].starts_with(&at.to_le_bytes())));
                thread::sleep(std::time::Duration::from_millis(10));
            }
        }
    }
}
