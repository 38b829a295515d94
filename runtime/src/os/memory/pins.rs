//! Strict mode's model of the pages that a card would pin: how many there are, and whether they are still
//! mapped.
//!
//! The preload sees only the C library's calls that unmap. To find raw system calls and discarded pages too, registered
//! pages are locked with `mlock`. A mapping that takes their place is not locked, which one system call tells.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::io::Errno;
use rustix::mm::{Advice, madvise, mlock, munlock};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use rxe_core::strict::Misuse;
use rxe_core::{Fault, Interval};
use urxe_net::ProcessStatic;

use crate::os::sleep;
use crate::os::sync::Mutex;

/// Each locked range may split a mapping in three, and a process has 65,530 mappings.
const MOST_WATCHED: usize = 8192;

/// An allocator waits at most 0.1 s for the mutex. After that its `madvise` fails, as for any locked page.
const LOCK_TRIES: u32 = 1000;
const LOCK_PAUSE: Interval = Interval::from_micros(100);

static PINS: ProcessStatic<Mutex<Pins>> = ProcessStatic::new();

#[derive(Default)]
struct Pins {
    /// The pinned bytes as the kernel would charge them: whole pages for each region, even where regions
    /// overlap.
    bytes: u64,
    has_reported_limit: bool,
    /// The pages of watched regions, by number.
    pages: BTreeMap<usize, Page>,
    watched: usize,
    registrations: u64,
}

struct Page {
    regions: u32,
    /// The first registration that saw the page's current mapping. Earlier ones registered a different page.
    since: u64,
    is_locked_by_program: bool,
}

/// The pages of one region, until it is dropped.
pub struct Pin {
    range: Range<usize>,
    /// `None` if the range could not be locked. Unmapped pages are still detected then, but replaced ones are
    /// not.
    registration: Option<u64>,
    has_been_reported: AtomicBool,
}

fn page_size() -> usize {
    // SAFETY: it has no preconditions. rustix's own way to find this crashes under valgrind.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

fn pages_of(range: &Range<usize>) -> Range<usize> {
    range.start / page_size()..range.end.div_ceil(page_size())
}

fn span(pages: &Range<usize>) -> (*mut c_void, usize) {
    (ptr::without_provenance_mut(pages.start * page_size()), pages.len().saturating_mul(page_size()))
}

/// Returns true if any of `pages` is locked, or a fault if any is unmapped. This relies on `MADV_COLD`
/// failing for locked pages. On a kernel without it all pages seem locked, and so nothing is reported.
fn is_locked(pages: Range<usize>) -> Result<bool, Fault> {
    let (start, len) = span(&pages);
    // SAFETY: the advice changes no contents.
    match unsafe { madvise(start, len, Advice::LinuxCold) } {
        Ok(()) => Ok(false),
        Err(Errno::NOMEM) => Err(Fault),
        Err(_) => Ok(true),
    }
}

fn set_locked(pages: Range<usize>, wanted: bool) -> bool {
    let (start, len) = span(&pages);
    // SAFETY: the calls change no contents, and fail on memory that is not mapped.
    unsafe { if wanted { mlock(start, len) } else { munlock(start, len) } }.is_ok()
}

/// Merges ascending page numbers into contiguous ranges.
fn runs(pages: impl Iterator<Item = usize>) -> impl Iterator<Item = Range<usize>> {
    let mut pages = pages.peekable();
    std::iter::from_fn(move || {
        let mut run = pages.next().map(|first| first..first + 1)?;
        while pages.next_if_eq(&run.end).is_some() {
            run.end += 1;
        }
        Some(run)
    })
}

impl Pins {
    fn charge(&mut self, bytes: u64) {
        self.bytes += bytes;
        let Some(limit) = getrlimit(Resource::Memlock).current.filter(|&limit| self.bytes > limit) else {
            return;
        };
        let is_exempt = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
        if !is_exempt && !std::mem::replace(&mut self.has_reported_limit, true) {
            Misuse::Memlock.report(format_args!(
                "{} bytes are registered, and RLIMIT_MEMLOCK is {limit}, so a card would refuse the last {bytes}; raise ulimit -l",
                self.bytes
            ));
        }
    }

    /// Locks `pages`, and returns the number of this registration.
    fn watch(&mut self, pages: Range<usize>) -> Option<u64> {
        self.registrations += 1;
        let any_is_locked = is_locked(pages.clone()) == Ok(true);
        let was_locked = |page| any_is_locked && is_locked(page..page + 1) == Ok(true);
        let before: Vec<_> = pages.clone().map(was_locked).collect();
        if self.watched == MOST_WATCHED || !set_locked(pages.clone(), true) {
            return None;
        }
        self.watched += 1;
        let since = self.registrations;
        for (number, is_locked_by_program) in pages.zip(before) {
            let page = self.pages.entry(number).or_insert(Page { regions: 0, since, is_locked_by_program });
            page.regions += 1;
            if !is_locked_by_program {
                (page.since, page.is_locked_by_program) = (since, false);
            }
        }
        Some(since)
    }

    fn unwatch(&mut self, pages: Range<usize>) {
        self.watched -= 1;
        let unused = self.pages.extract_if(pages, |_, page| {
            page.regions -= 1;
            page.regions == 0
        });
        let ours = unused.filter(|(_, page)| !page.is_locked_by_program).map(|(number, _)| number);
        runs(ours).for_each(|run| _ = set_locked(run, false));
    }
}

impl Pin {
    /// Pins `range`, which must be mapped. `replaced` is the region's previous pin, which does not count
    /// against the limit.
    pub fn new(range: Range<usize>, replaced: Option<&Pin>) -> Self {
        let (pages, mut pins) = (pages_of(&range), PINS.get().lock());
        let refund = replaced.map_or(0, Self::bytes);
        pins.bytes -= refund;
        pins.charge(span(&pages).1 as u64);
        pins.bytes += refund;
        Self { range, registration: pins.watch(pages), has_been_reported: false.into() }
    }

    fn bytes(&self) -> u64 {
        span(&pages_of(&self.range)).1 as u64
    }

    /// Reports an access to pages that were replaced since registration. Fails if they are unmapped.
    #[cold]
    pub fn check(&self, access: Range<usize>) -> Result<(), Fault> {
        for number in pages_of(&access) {
            let is_locked = is_locked(number..number + 1).inspect_err(|Fault| self.report("unmapped"))?;
            let since = || PINS.get().lock().pages.get(&number).map(|page| page.since);
            if self.registration.is_some_and(|registration| !is_locked || since() > Some(registration)) {
                self.report("replaced");
            }
        }
        Ok(())
    }

    pub(super) fn report(&self, fate: &str) {
        if !self.has_been_reported.swap(true, Relaxed) {
            Misuse::StaleRegion.report(format_args!(
                "the region of {} bytes at {:#x} is used after its pages were {fate}, and a card would use the old ones; register it again",
                self.range.len(),
                self.range.start
            ));
        }
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut pins = PINS.get().lock();
        pins.bytes -= self.bytes();
        self.registration.inspect(|_| pins.unwatch(pages_of(&self.range)));
    }
}

/// Called when the kernel has refused to discard the pages of `range`. If our locks may be the cause, removes
/// them and calls `retry`, which returns true on success. Pages that the program has locked stay locked.
///
/// Allocators call this, perhaps from within [`Pins`] or while another thread there waits for them. So it allocates
/// nothing, and does not wait long for the mutex.
pub fn retry_discard(range: Range<usize>, retry: impl FnOnce() -> bool) {
    let Some(pins) = PINS.existing() else { return };
    let try_lock = |tries| {
        if tries > 0 {
            sleep(LOCK_PAUSE);
        }
        pins.try_lock()
    };
    let Some(pins) = (0..LOCK_TRIES).find_map(try_lock) else { return };
    let pages = || pins.pages.range(pages_of(&range));
    if pages().next().is_none() || pages().any(|(_, page)| page.is_locked_by_program) {
        return;
    }
    // A page that is no longer locked has been replaced. Locking it again would hide that.
    let was_whole = pages().all(|(&number, _)| is_locked(number..number + 1) == Ok(true));
    let set_all =
        |wanted| runs(pages().map(|(&number, _)| number)).for_each(|run| _ = set_locked(run, wanted));
    set_all(false);
    if !retry() && was_whole {
        set_all(true);
    }
}

/// The program has locked `range`, so those of its pages that are registered must stay locked when their regions go.
pub fn after_mlock(range: Range<usize>) {
    if let Some(mut pins) = PINS.existing().map(Mutex::lock) {
        pins.pages.range_mut(pages_of(&range)).for_each(|(_, page)| page.is_locked_by_program = true);
    }
}

/// The program has unlocked `range`. Locks its registered pages again, so that they do not seem replaced.
pub fn after_munlock(range: Range<usize>) {
    let Some(mut pins) = PINS.existing().map(Mutex::lock) else { return };
    let watched = pins.pages.range_mut(pages_of(&range)).map(|(&number, page)| {
        page.is_locked_by_program = false;
        number
    });
    runs(watched).for_each(|run| _ = set_locked(run, true));
}
