//! Our own threads. The calling thread leads: it runs ordinary sequential code and shares out loops.
//!
//! A loop ends when its tasks are done, not when every thread has arrived, so a thread that the system has not
//! scheduled holds nobody up. Workers spin briefly between loops and then sleep.

use super::parts::Parts;
use super::process::{NoFork, stay_loaded};
use crate::warn;
use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

/// How long a worker stays awake without work: long enough to span the sampling between two tokens.
const LINGER: Duration = Duration::from_millis(2);
/// Spins between offers of the CPU to other threads.
const SPINS: u32 = 512;

/// The CPUs that this process may use, given its affinity and its container's quota.
pub fn usable_cpus() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// A resizable set of threads that survives `fork`. Each context has its own.
#[derive(Default)]
pub struct Pool {
    crew: Option<Crew>,
    /// The largest team asked for so far, and the size that it was given.
    granted: (usize, usize),
    ignore_cpu_limit: bool,
}

impl Pool {
    /// A pool that starts as many threads as asked even on fewer CPUs, to test that results do not depend on them.
    pub fn oversubscribed() -> Self {
        Self { ignore_cpu_limit: true, ..Self::default() }
    }

    /// Runs `work` on this thread with a team of up to `threads`, never more than there are usable CPUs.
    pub fn enter<R>(&mut self, threads: usize, work: impl FnOnce(&Team<'_>) -> R) -> R {
        if self.crew.as_ref().is_some_and(Crew::left_behind_by_fork) {
            (self.crew, self.granted) = (None, (0, 0));
        }
        if threads > self.granted.0 {
            self.grow(threads);
        }
        let size = threads.min(self.granted.1).max(1);
        let shared = self.crew.as_ref().filter(|_| size > 1).map(|crew| &*crew.shared);
        if let Some(shared) = shared {
            shared.wake(size);
        }
        work(&Team { shared, size, busy: Cell::new(false) })
    }

    fn grow(&mut self, threads: usize) {
        let mut size = if self.ignore_cpu_limit { threads } else { threads.min(usable_cpus()) };
        if size > self.granted.1.max(1) {
            self.crew = None;
            match Crew::start(size - 1) {
                Ok(crew) => self.crew = Some(crew),
                Err(cause) => {
                    warn!("cannot start {} threads, so one does all the work: {cause}", size - 1);
                    size = 1;
                }
            }
        }
        self.granted = (threads, size);
    }
}

/// The threads of one [`Pool::enter`].
pub struct Team<'a> {
    shared: Option<&'a Shared>,
    size: usize,
    /// Also makes a team `!Sync`, so tasks cannot start loops of their own.
    busy: Cell<bool>,
}

impl Team<'_> {
    /// A team of the calling thread alone.
    pub fn solo() -> Self {
        Self { shared: None, size: 1, busy: Cell::new(false) }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Calls `task(index, part, worker)` for every part, claimed in order by whichever thread is free.
    /// `worker` is below [`size`](Self::size). A panic in a task resumes on the calling thread.
    #[inline]
    pub fn each<P: Parts>(&self, parts: P, task: impl Fn(usize, P::Part, usize) + Sync) {
        // SAFETY: `run` passes each index below the count exactly once.
        self.run(parts.count(), &|index, worker| task(index, unsafe { parts.part(index) }, worker));
    }

    /// Like [`each`](Self::each), and lends every thread its own element of `scratch`.
    #[inline]
    pub fn each_with<P: Parts, S: Send>(
        &self,
        parts: P,
        scratch: &mut [S],
        task: impl Fn(usize, P::Part, &mut S) + Sync,
    ) {
        assert!(scratch.len() >= self.size);
        let scratch = AtomicPtr::new(scratch.as_mut_ptr());
        // SAFETY: worker numbers are distinct and below the team's size, and a worker runs one task at a time.
        self.each(parts, |index, part, worker| task(index, part, unsafe { &mut *scratch.load(Relaxed).add(worker) }));
    }

    fn run(&self, count: usize, task: &(dyn Fn(usize, usize) + Sync)) {
        let Some(shared) = self.shared.filter(|_| count > 1) else {
            return (0..count).for_each(|index| task(index, 0));
        };
        assert!(u32::try_from(count).is_ok() && !self.busy.replace(true));
        let job = Job { task, count };
        shared.done.0.store(0, Relaxed);
        shared.claims.0.job.store((&raw const job).cast_mut().cast(), Relaxed);
        shared.claims.0.ticket.store((self.size as u64) << 32 | count as u64, SeqCst);
        shared.wake(self.size);
        shared.work(0);
        let mut spins = 0;
        while shared.done.0.load(Acquire) < count {
            pause(&mut spins);
        }
        self.busy.set(false);
        if shared.panicked.load(Relaxed) {
            shared.panicked.store(false, Relaxed);
            let payload = shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
            resume_unwind(payload.unwrap_or_else(|| Box::new("a worker panicked")));
        }
    }
}

/// Returns whether the thread yielded, which is when it is worth looking at the clock.
#[inline]
fn pause(spins: &mut u32) -> bool {
    *spins += 1;
    if *spins < SPINS {
        std::hint::spin_loop();
        return false;
    }
    *spins = 0;
    thread::yield_now();
    true
}

struct Job<'a> {
    task: &'a (dyn Fn(usize, usize) + Sync),
    count: usize,
}

#[derive(Default)]
#[repr(align(128))]
struct OwnCacheLine<T>(T);

#[derive(Default)]
struct Claims {
    /// The team's size in the high half and the number of unclaimed tasks in the low half.
    ticket: AtomicU64,
    /// The leader's [`Job`], valid while any claimed task is unfinished.
    job: AtomicPtr<()>,
}

#[derive(Default)]
struct Sleeper {
    asleep: AtomicBool,
    thread: OnceLock<Thread>,
}

#[derive(Default)]
struct Shared {
    claims: OwnCacheLine<Claims>,
    done: OwnCacheLine<AtomicUsize>,
    sleepers: Box<[Sleeper]>,
    quit: AtomicBool,
    panicked: AtomicBool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Shared {
    fn offers_work(ticket: u64, worker: usize) -> bool {
        ticket as u32 > 0 && (worker as u64) < ticket >> 32
    }

    /// Runs tasks until none is left to claim, and says whether there were any.
    fn work(&self, worker: usize) -> bool {
        let claims = &self.claims.0;
        let claim = |ticket: u64| Self::offers_work(ticket, worker).then(|| ticket - 1);
        let mut finished = 0;
        while let Ok(ticket) = claims.ticket.fetch_update(AcqRel, Relaxed, claim) {
            // SAFETY: the leader keeps the job alive until every claimed task is counted in `done`, and ours is not.
            let job = unsafe { &*claims.job.load(Relaxed).cast::<Job<'_>>() };
            let index = job.count - ticket as u32 as usize;
            if let Err(payload) = catch_unwind(AssertUnwindSafe(|| (job.task)(index, worker))) {
                *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
                self.panicked.store(true, Relaxed);
            }
            finished += 1;
        }
        if finished > 0 {
            self.done.0.fetch_add(finished, Release);
        }
        finished > 0
    }

    fn serve(&self, worker: usize) {
        let sleeper = &self.sleepers[worker - 1];
        sleeper.thread.get_or_init(thread::current);
        let (mut spins, mut idle_since) = (0, None);
        while !self.quit.load(Relaxed) {
            if self.work(worker) {
                (spins, idle_since) = (0, None);
            } else if pause(&mut spins) && idle_since.get_or_insert_with(Instant::now).elapsed() > LINGER {
                sleeper.asleep.store(true, SeqCst);
                if !self.quit.load(SeqCst) && !Self::offers_work(self.claims.0.ticket.load(SeqCst), worker) {
                    thread::park();
                }
                sleeper.asleep.store(false, Relaxed);
                idle_since = None;
            }
        }
    }

    fn wake(&self, team_size: usize) {
        for sleeper in &self.sleepers[..team_size - 1] {
            if sleeper.asleep.load(SeqCst)
                && sleeper.asleep.swap(false, SeqCst)
                && let Some(thread) = sleeper.thread.get()
            {
                thread.unpark();
            }
        }
    }
}

/// A private rayon pool whose threads each hold one standing job, so that entering it allocates nothing.
struct Crew {
    shared: Arc<Shared>,
    threads: Option<(rayon::ThreadPool, Vec<JoinHandle<()>>)>,
    process: u32,
}

impl Crew {
    fn start(workers: usize) -> Result<Self, rayon::ThreadPoolBuildError> {
        // On its way to the job a thread takes process-wide locks of rayon's, which a `fork` would leave held for ever.
        let _no_fork = NoFork::begin();
        stay_loaded();
        let mut handles = Vec::new();
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(workers)
            .spawn_handler(|worker| {
                let name = format!("hearth-{}", worker.index() + 1);
                handles.push(thread::Builder::new().name(name).spawn(|| worker.run())?);
                Ok(())
            })
            .build()?;
        let sleepers = (0..workers).map(|_| Sleeper::default()).collect();
        let shared = Arc::new(Shared { sleepers, ..Shared::default() });
        let theirs = Arc::clone(&shared);
        pool.spawn_broadcast(move |worker| theirs.serve(worker.index() + 1));
        for sleeper in &shared.sleepers {
            sleeper.thread.wait();
        }
        Ok(Self { shared, threads: Some((pool, handles)), process: std::process::id() })
    }

    fn left_behind_by_fork(&self) -> bool {
        self.process != std::process::id()
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        let Some((pool, handles)) = self.threads.take() else { return };
        if self.left_behind_by_fork() {
            // The threads do not exist in this process, and their locks may be held for ever.
            return std::mem::forget((pool, handles));
        }
        self.shared.quit.store(true, SeqCst);
        self.shared.wake(handles.len() + 1);
        drop(pool);
        handles.into_iter().for_each(|handle| drop(handle.join()));
    }
}

#[cfg(test)]
mod tests {
    use super::super::parts::{Chain, Chunks, Tiles};
    use super::*;

    #[test]
    fn every_part_is_visited_once_at_any_size() {
        let mut pool = Pool::oversubscribed();
        let mut rng = fastrand::Rng::with_seed(1);
        for threads in [1, 4, 2, 7, 3] {
            pool.enter(threads, |team| {
                assert_eq!(team.size(), threads);
                for _ in 0..50 {
                    let (width, height) = (rng.usize(1..20), rng.usize(0..20));
                    let (mut a, mut b) = (vec![0; width * height], vec![0; width * 3]);
                    let tiles = [&mut a, &mut b].map(|m| Tiles::new(m, width, rng.usize(1..9), rng.usize(1..9)));
                    team.each(Chain(tiles), |_, (_, mut tile), worker| {
                        assert!(worker < threads);
                        tile.rows().for_each(|row| tile.row(row).iter_mut().for_each(|x| *x += 1));
                    });
                    let mut counts = vec![0; threads];
                    team.each_with(Chunks::new(&mut a, 5), &mut counts, |_, chunk, count| *count += chunk.len());
                    assert_eq!(counts.iter().sum::<usize>(), a.len());
                    assert!(a.iter().chain(&b).all(|&x| x == 1));
                }
            });
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_goes_on() {
        let mut pool = Pool::oversubscribed();
        let failing = || pool.enter(3, |team| team.each(64, |index, (), _| assert_ne!(index, 40)));
        assert!(catch_unwind(AssertUnwindSafe(failing)).is_err());
        let total = AtomicUsize::new(0);
        pool.enter(3, |team| team.each(64, |index, (), _| _ = total.fetch_add(index, Relaxed)));
        assert_eq!(total.into_inner(), 63 * 32);
    }

    #[test]
    fn a_team_never_outnumbers_the_cpus() {
        assert_eq!(Pool::default().enter(100_000, |team| team.size()), usable_cpus());
    }
}
