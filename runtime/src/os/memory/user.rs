//! Copies to and from a range of this process's addresses.
//!
//! The program may touch these bytes while we do, as it may under a real adapter's DMA. So no
//! reference to them is ever made, and nothing that we decide depends on reading them twice.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::os::sync::Mutex;
use rustix::io::Errno;
use rustix::mm::{Advice, MsyncFlags, madvise, msync};
use rxe_core::{Fault, Memory};

use super::guarded::{self, Refusal};
use super::mapped::Access;
use super::{MappedPages, words};

pub struct UserMemory {
    base: usize,
    len: usize,
    /// If set, the kernel does each copy, so a bad address is an error and not a signal.
    guarded: bool,
    /// The device's lock for atomics, which is needed because a guarded atomic is a separate read and write.
    atomics: Option<Arc<Mutex<()>>>,
    pages: Option<MappedPages>,
}

impl UserMemory {
    /// # Safety
    ///
    /// For as long as it is used, the range must hold nothing that a write from outside would make
    /// invalid and, unless `guarded`, must stay mapped for the accesses made.
    pub unsafe fn new(base: usize, len: usize, guarded: bool, atomics: Option<Arc<Mutex<()>>>) -> Self {
        Self { base, len, guarded, atomics, pages: None }
    }

    /// Has each access fail whose pages the program is seen to have unmapped.
    #[must_use]
    pub fn watched_by(self, pages: MappedPages) -> Self {
        Self { pages: Some(pages), ..self }
    }

    /// Returns the address of a range, which stays mapped while the guard lives.
    #[inline]
    fn access(&self, offset: u64, len: usize) -> Result<(*mut u8, Option<Access>), Fault> {
        let start = self.at(offset, len as u64)?;
        Ok((start, self.pages.as_ref().map(|pages| pages.access(start.addr(), len)).transpose()?))
    }

    /// Returns whether a guarded copy has been made. If the process may not ask the kernel for one, checks the range
    /// for a plain copy instead. That misses only an unmapping at this very moment.
    #[cold]
    fn is_copied(
        &self,
        outcome: Result<(), Refusal>,
        offset: u64,
        len: usize,
        writes: bool,
    ) -> Result<bool, Fault> {
        match outcome {
            Ok(()) => Ok(true),
            Err(Refusal::BadAddress) => Err(Fault),
            Err(Refusal::Forbidden) => self.prefetch(offset, len as u64, writes).map(|()| false),
        }
    }

    #[inline]
    fn at(&self, offset: u64, len: u64) -> Result<*mut u8, Fault> {
        let within = offset.checked_add(len).is_some_and(|end| end <= self.len as u64);
        let address = self.base.checked_add(offset as usize).filter(|_| within).ok_or(Fault)?;
        Ok(ptr::with_exposed_provenance_mut(address))
    }

    /// Returns the start and length of the whole pages that contain a range.
    fn pages(&self, offset: u64, len: u64) -> Result<(*mut c_void, usize), Fault> {
        let start = self.at(offset, len)?;
        let page = page_of(start);
        Ok((page.cast(), (len as usize).checked_add(start.addr() - page.addr()).ok_or(Fault)?))
    }
}

fn page_of(byte: *mut u8) -> *mut u8 {
    // SAFETY: it has no preconditions. rustix's own way to find this crashes under valgrind.
    byte.wrapping_sub(byte.addr() % unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize)
}

impl Memory for UserMemory {
    fn size(&self) -> u64 {
        self.len as u64
    }

    fn address(&self) -> Option<u64> {
        Some(self.base as u64)
    }

    #[inline]
    fn read(&self, offset: u64, into: &mut [u8]) -> Result<(), Fault> {
        let (from, _access) = self.access(offset, into.len())?;
        if self.guarded && self.is_copied(guarded::load(into, from), offset, into.len(), false)? {
            return Ok(());
        }
        // SAFETY: `at` checked the bounds, and `new` was promised that they are mapped.
        unsafe { words::load(into, from) };
        Ok(())
    }

    #[inline]
    fn write(&self, offset: u64, from: &[u8]) -> Result<(), Fault> {
        let (to, _access) = self.access(offset, from.len())?;
        // SAFETY: `at` checked the bounds, and `new` was promised that the range may be written.
        if self.guarded && self.is_copied(unsafe { guarded::store(from, to) }, offset, from.len(), true)? {
            return Ok(());
        }
        // SAFETY: as in `read`.
        unsafe { words::store(from, to) };
        Ok(())
    }

    fn update(&self, offset: u64, change: &dyn Fn(u64) -> u64) -> Result<u64, Fault> {
        let word = Some(self.at(offset, 8)?.cast::<u64>()).filter(|word| word.is_aligned()).ok_or(Fault)?;
        let _alone = self.atomics.as_ref().map(|atomics| atomics.lock());
        if self.guarded {
            let mut bytes = [0; 8];
            self.read(offset, &mut bytes)?;
            let old = u64::from_ne_bytes(bytes);
            return if change(old) == old {
                Ok(old)
            } else {
                self.write(offset, &change(old).to_ne_bytes()).map(|()| old)
            };
        }
        let _access = self.access(offset, 8)?;
        // SAFETY: as in `read`, and the word is aligned.
        let word = unsafe { AtomicU64::from_ptr(word) };
        let (Ok(old) | Err(old)) = word.fetch_update(AcqRel, Acquire, |old| Some(change(old)));
        Ok(old)
    }

    fn persist(&self, offset: u64, length: u64) -> Result<(), Fault> {
        let (pages, len) = self.pages(offset, length)?;
        // SAFETY: the call changes no memory, and fails on any that is not mapped.
        unsafe { msync(pages, len, MsyncFlags::SYNC) }.map_err(|_| Fault)
    }

    fn prefetch(&self, offset: u64, length: u64, for_writing: bool) -> Result<(), Fault> {
        let (pages, len) = self.pages(offset, length)?;
        let advice = if for_writing { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
        let mut on_the_stack = 0u8;
        // SAFETY: these calls change no contents, and fail on memory that is not mapped.
        let populated = unsafe {
            match madvise(pages, len, advice) {
                // Before Linux 5.14, and in gVisor, the advice fails on a good page too. Then only holes are found.
                Err(Errno::INVAL) if madvise(page_of(&raw mut on_the_stack).cast(), 1, advice).is_err() => {
                    msync(pages, len, MsyncFlags::ASYNC)
                }
                populated => populated,
            }
        };
        populated.map_err(|_| Fault)
    }
}
