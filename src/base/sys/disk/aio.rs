//! Linux's native asynchronous reads: many per system call and, unlike io_uring, allowed in containers.

use super::{Read, check_length, failure};
use crate::Result;
use std::io;
use std::os::fd::AsRawFd;

/// Reads in flight at once.
const DEPTH: usize = 512;
/// Reads per system call.
const BURST: usize = 64;

/// The kernel's `iocb`, on a little-endian machine.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Request {
    /// Comes back in the event.
    tag: u64,
    key_and_flags: u64,
    /// Zero is a read at the default priority.
    opcode_and_priority: u32,
    descriptor: u32,
    address: u64,
    len: u64,
    offset: u64,
    unused: [u64; 2],
}

/// The kernel's `io_event`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Event {
    tag: u64,
    request: u64,
    result: i64,
    unused: i64,
}

pub struct Queue {
    context: libc::c_ulong,
    process: u32,
    /// The offset and the needed length of the read with each tag, and the tags that are free.
    expected: Vec<(usize, usize)>,
    free: Vec<usize>,
}

impl Queue {
    pub fn new() -> Option<Self> {
        let mut context: libc::c_ulong = 0;
        // SAFETY: the call only writes the handle.
        let status = unsafe { libc::syscall(libc::SYS_io_setup, DEPTH, &raw mut context) };
        (status == 0).then(|| Self {
            context,
            process: std::process::id(),
            expected: vec![(0, 0); DEPTH],
            free: (0..DEPTH).collect(),
        })
    }

    /// A queue does not survive `fork`.
    pub fn is_ours(&self) -> bool {
        self.process == std::process::id()
    }

    pub fn read_while<'a>(
        &mut self,
        reads: impl Iterator<Item = Read<'a>>,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (flight, mut reads) = (Flight(self), reads.peekable());
        while flight.0.free.len() >= BURST && reads.peek().is_some() {
            flight.0.submit(&mut reads)?;
        }
        work()?;
        while reads.peek().is_some() {
            flight.0.collect(BURST.saturating_sub(flight.0.free.len()))?;
            flight.0.submit(&mut reads)?;
        }
        flight.0.collect(DEPTH - flight.0.free.len())
    }

    /// Starts up to a burst of reads. Only a [`Flight`] may call this, so that the buffers outlive them.
    fn submit<'a>(&mut self, reads: &mut impl Iterator<Item = Read<'a>>) -> Result<()> {
        let (mut requests, mut count) = ([Request::default(); BURST], 0);
        for (request, read) in requests.iter_mut().zip(self.free.iter().rev()).zip(reads) {
            let (request, &tag) = request;
            self.expected[tag] = (read.offset, read.needed);
            *request = Request {
                tag: tag as u64,
                descriptor: read.file.file.as_raw_fd() as u32,
                address: read.into.as_mut_ptr() as u64,
                len: read.into.len() as u64,
                offset: read.offset as u64,
                ..Request::default()
            };
            count += 1;
        }
        let pointers = requests.each_mut().map(std::ptr::from_mut);
        let mut started = 0;
        while started < count {
            // SAFETY: the requests are valid for the call, and each one's buffer stays borrowed until the flight ends.
            let status = unsafe {
                libc::syscall(libc::SYS_io_submit, self.context, count - started, pointers[started..].as_ptr())
            };
            if status <= 0 {
                return Err(failure(requests[started].offset as usize, io::Error::last_os_error()));
            }
            started += status as usize;
            self.free.truncate(self.free.len() - status as usize);
        }
        Ok(())
    }

    /// Waits for `count` reads, even if some of them fail.
    fn collect(&mut self, mut count: usize) -> Result<()> {
        let mut outcome = Ok(());
        while count > 0 {
            let (mut events, wanted, for_ever) =
                ([Event::default(); BURST], count.min(BURST), std::ptr::null::<libc::timespec>());
            // SAFETY: `events` has room for `wanted` results.
            let status = unsafe {
                libc::syscall(libc::SYS_io_getevents, self.context, wanted, wanted, events.as_mut_ptr(), for_ever)
            };
            let Ok(arrived) = usize::try_from(status) else {
                let cause = io::Error::last_os_error();
                if cause.kind() == io::ErrorKind::Interrupted {
                    continue;
                }
                // Destroying the queue is the other way to be sure that the kernel has let go of the buffers.
                self.destroy();
                return Err(failure(0, cause));
            };
            for event in &events[..arrived] {
                let (offset, needed) = self.expected[event.tag as usize];
                self.free.push(event.tag as usize);
                outcome = outcome.and_then(|()| match usize::try_from(event.result) {
                    Ok(read) => check_length(offset, read, needed),
                    Err(_) => Err(failure(offset, io::Error::from_raw_os_error(-event.result as i32))),
                });
            }
            count -= arrived;
        }
        outcome
    }

    fn destroy(&mut self) {
        if self.is_ours() {
            // SAFETY: the handle is this process's own, and the call waits for any reads in flight.
            unsafe { libc::syscall(libc::SYS_io_destroy, self.context) };
            self.process = 0;
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.destroy();
    }
}

/// Waits for the reads in flight however its scope is left, since the kernel writes to borrowed buffers.
struct Flight<'a>(&'a mut Queue);

impl Drop for Flight<'_> {
    fn drop(&mut self) {
        // Reads are left only after an error or a panic, which is what the caller will hear of.
        let _ = self.0.collect(DEPTH - self.0.free.len());
    }
}
