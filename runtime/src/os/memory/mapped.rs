//! Which registered pages are still those that the program registered.
//!
//! A card pins a region's pages, and goes on using them after the program has unmapped them. This device knows only
//! addresses, so it would crash the process or touch whatever is mapped there next. To prevent that, the preload
//! brackets each call that unmaps with an [`Unmapping`], and each copy holds an [`Access`].
//!
//! Allocators unmap while they hold locks of their own. So an [`Unmapping`] allocates nothing, and waits only for
//! what never allocates: the index's lock, and copies that are under way.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize};

use crossbeam_utils::{Backoff, CachePadded};
use rxe_core::allocation::{ensure_room, out_of_memory};
use rxe_core::{Fault, Interval};
use urxe_net::ProcessStatic;
use zerocopy::FromZeros;

use super::index::{Index, Link, Region};
use crate::Result;
use crate::os::sleep;
use crate::os::sync::Mutex;

/// The smallest page of any machine. A larger page is several of these.
const PAGE: usize = 4096;
/// Threads share this many counts of their copies, so that few of them write to one cache line.
const COUNTERS: usize = 32;
/// An unmapping waits for a copy for a second at most. A copy that takes longer is stuck in a page fault, or has been
/// interrupted by the very signal handler that is unmapping.
const MOST_PAUSES: u32 = 10_000;
const PAUSE: Interval = Interval::from_micros(100);

/// The states of a page. An access needs `MAPPED`.
const MAPPED: u8 = 0;
const IN_DOUBT: u8 = 1;
const GONE: u8 = 2;

static REGIONS: ProcessStatic<Regions> = ProcessStatic::new();

#[derive(Default)]
struct Regions {
    index: Mutex<Index>,
    /// The thread that may lock the index, or zero.
    holder: AtomicUsize,
    /// How many regions there have been, and how many there are.
    made: AtomicU64,
    count: AtomicUsize,
    copies: [CachePadded<AtomicU32>; COUNTERS],
}

/// Pauses between looks at something that another thread is about to release. That thread may need this CPU.
fn pause(backoff: &Backoff) {
    if backoff.is_completed() { sleep(PAUSE) } else { backoff.snooze() }
}

impl Regions {
    /// Runs `work`, which must not allocate or free. Returns `None` in a signal handler that has interrupted such work.
    fn with_index<T>(&self, work: impl FnOnce(&mut Index) -> T) -> Option<T> {
        let (thread, backoff) = (crate::os::thread_address(), Backoff::new());
        while let Err(holder) = self.holder.compare_exchange(0, thread, SeqCst, Relaxed) {
            if holder == thread {
                return None;
            }
            pause(&backoff);
        }
        let outcome = work(&mut self.index.lock());
        self.holder.store(0, Release);
        Some(outcome)
    }

    /// Applies `change` to the state of each page in `range`, in the regions before number `made`. Returns whether there
    /// was any.
    fn change(&self, range: &Range<usize>, made: u64, change: impl Fn(u8) -> u8) -> bool {
        let pages = pages_of(range);
        let change_all = |index: &mut Index| {
            let mut has_any = false;
            for region in index.overlapping(pages.clone()).filter(|region| region.number < made) {
                let own = pages.start.saturating_sub(region.first_page)..pages.end - region.first_page;
                for page in region.pages.iter().take(own.end).skip(own.start) {
                    page.store(change(page.load(Relaxed)), Relaxed);
                }
                has_any = true;
            }
            has_any
        };
        !range.is_empty() && self.with_index(change_all) == Some(true)
    }

    /// Returns once every copy has ended that may have begun before this thread's changes.
    fn wait_for_copies(&self) {
        std::sync::atomic::fence(SeqCst);
        let (backoff, mut pauses) = (Backoff::new(), 0..MOST_PAUSES);
        for copies in &self.copies {
            while copies.load(SeqCst) > 0 && pauses.next().is_some() {
                pause(&backoff);
            }
        }
    }
}

#[inline]
fn pages_of(range: &Range<usize>) -> Range<usize> {
    range.start / PAGE..range.end.div_ceil(PAGE)
}

/// The pages of one region, which are watched until this is dropped.
pub struct MappedPages {
    regions: &'static Regions,
    region: Arc<Region>,
    range: Range<usize>,
    is_reported: AtomicBool,
}

impl MappedPages {
    /// `range` is mapped, and is not empty. The first access that fails is logged if `warns`.
    pub fn watch(range: Range<usize>, warns: bool) -> Result<Self> {
        let (regions, numbers) = (REGIONS.get(), pages_of(&range));
        ensure_room(numbers.len())?;
        let pages = <[AtomicU8]>::new_box_zeroed_with_elems(numbers.len()).map_err(|_| out_of_memory())?;
        let number = regions.made.fetch_add(1, SeqCst);
        let region = Arc::new(Region { link: Link::default(), number, first_page: numbers.start, pages });
        regions.count.fetch_add(1, SeqCst);
        regions.with_index(|index| index.insert(region.clone()));
        Ok(Self { regions, region, range, is_reported: (!warns).into() })
    }

    /// Keeps `len` bytes at `address`, which lie in the region, from being unmapped. Fails if they have been.
    #[inline]
    pub fn access(&self, address: usize, len: usize) -> Result<Access, Fault> {
        // Threads' stacks lie far apart. This spreads them as Fibonacci hashing does.
        let stack = (&raw const len).addr() as u64 >> 16;
        let copies =
            &*self.regions.copies[(stack.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize % COUNTERS];
        copies.fetch_add(1, SeqCst);
        let access = Access(copies);
        let start = address - self.region.first_page * PAGE;
        let pages = self.region.pages.get(pages_of(&(start..start + len))).unwrap_or_default();
        if len == 0 || pages.iter().all(|page| page.load(SeqCst) == MAPPED) {
            return Ok(access);
        }
        drop(access);
        Err(self.report())
    }

    #[cold]
    fn report(&self) -> Fault {
        if !self.is_reported.swap(true, Relaxed) {
            tracing::warn!(
                "a request fails: it uses the region of {} bytes at {:#x}, whose pages the program has unmapped or \
                 freed since. A card would use the old pages; register the memory again",
                self.range.len(),
                self.range.start
            );
        }
        Fault
    }
}

impl Drop for MappedPages {
    fn drop(&mut self) {
        // `self.region` outlives the index's reference, so nothing is freed under the lock.
        self.regions.with_index(|index| index.remove(&self.region));
        self.regions.count.fetch_sub(1, SeqCst);
    }
}

/// A copy that is under way. Its thread must not allocate or free until this is dropped.
pub struct Access(&'static AtomicU32);

impl Drop for Access {
    #[inline]
    fn drop(&mut self) {
        self.0.fetch_sub(1, Release);
    }
}

/// A call of the program's that may unmap memory.
#[must_use]
pub struct Unmapping {
    regions: &'static Regions,
    /// Regions from this number on are newer than the call. They may hold its addresses, mapped anew.
    made: u64,
    in_doubt: Range<usize>,
}

impl Unmapping {
    /// Returns whether the process has any region to protect.
    #[inline]
    pub fn is_needed() -> bool {
        REGIONS.existing().is_some_and(|regions| regions.count.load(Relaxed) > 0)
    }

    #[inline]
    pub fn begin() -> Self {
        let regions = REGIONS.get();
        Self { regions, made: regions.made.load(SeqCst), in_doubt: 0..0 }
    }

    /// Keeps the device out of the pages that `range` touches, until the call has ended. Returns whether any is registered.
    pub fn suspend(&mut self, range: Range<usize>) -> bool {
        let is_registered = self.regions.change(&range, self.made, |state| state.max(IN_DOUBT));
        if is_registered {
            self.in_doubt = range;
            self.regions.wait_for_copies();
        }
        is_registered
    }

    /// The call has unmapped or replaced the pages that `range` touches.
    #[inline]
    pub fn note_gone(&self, range: Range<usize>) {
        if !range.is_empty() {
            self.regions.change(&range, self.made, |_| GONE);
        }
    }
}

impl Drop for Unmapping {
    #[inline]
    fn drop(&mut self) {
        if !self.in_doubt.is_empty() {
            self.regions.change(&self.in_doubt, self.made, |state| if state == GONE { GONE } else { MAPPED });
        }
    }
}
