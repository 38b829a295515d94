//! Memory regions and windows.

use std::sync::{Arc, Weak};

use rxe_core::{Memory, ensure};

use super::{Access, Buffer, Lkey, Mapping, Operation, Pd, RemoteAddress, Rkey, Sge, WindowType};
use crate::Result;
use urxe_runtime::driver::Ticket;
use urxe_runtime::os::memory::{MappedPages, PinnedMemory, UserMemory};

/// An entry in the device's table of keys, removed when dropped.
struct Key {
    value: u32,
    pd: Pd,
    _ticket: Ticket,
}

impl Drop for Key {
    fn drop(&mut self) {
        if let Ok(engine) = self.pd.context().engine() {
            engine.send_held();
            engine.adapter.deregister(Lkey(self.value));
        }
    }
}

/// Registered memory. Once it has been dropped, the device never touches that memory again.
pub struct MemoryRegion {
    key: Key,
    iova: u64,
    /// Dangling except in strict mode.
    pinned: Weak<PinnedMemory>,
}

/// A region that gets its memory from a work request, and loses it to an invalidation.
pub struct FastRegion(Key);

/// A key that opens part of a region to peers, once a work request has bound it.
pub struct MemoryWindow(Key);

impl Pd {
    /// Registers `buffer`. The region is addressed by the buffer's own addresses or, with
    /// [`Access::ZERO_BASED`], from zero.
    pub fn register(&self, buffer: &Buffer, access: Access) -> Result<MemoryRegion> {
        self.insert(Mapping::new(buffer.share(), buffer.addr(), access)?)
    }

    /// Registers `len` bytes at `addr`, which work requests and peers then know as `iova`.
    /// With [`Access::ON_DEMAND`], a null `addr` and a `len` of `usize::MAX` cover the whole process.
    ///
    /// # Safety
    ///
    /// Until the region is dropped, the device may read and, given the rights, write those bytes at
    /// any time. They must stay mapped, unless the region is on demand or memory is guarded.
    #[allow(unsafe_code)]
    pub unsafe fn register_raw(
        &self,
        addr: *mut u8,
        len: usize,
        iova: u64,
        access: Access,
    ) -> Result<MemoryRegion> {
        // SAFETY: the caller's promise is the same.
        let (mapping, pinned) = unsafe { self.map(addr, len, iova, access, &Weak::new()) }?;
        self.insert(mapping).map(|region| MemoryRegion { pinned, ..region })
    }

    /// # Safety
    ///
    /// The same as for [`Self::register_raw`].
    #[allow(unsafe_code)]
    unsafe fn map(
        &self,
        addr: *mut u8,
        len: usize,
        iova: u64,
        access: Access,
        replaced: &Weak<PinnedMemory>,
    ) -> Result<(Mapping, Weak<PinnedMemory>)> {
        let engine = self.context().present()?;
        let (base, on_demand) = (addr.expose_provenance(), access.contains(Access::ON_DEMAND));
        ensure!(base.checked_add(len).is_some(), EINVAL, "{len} bytes at {addr:p} pass the last address");
        let guarded = on_demand || engine.config.guard_memory;
        // SAFETY: the caller's promise.
        let plain = || unsafe { UserMemory::new(base, len, guarded, Some(engine.atomics.clone())) };
        let mapping = Mapping::new(Arc::new(plain()), iova, access)?;
        if on_demand || len == 0 {
            return Ok((mapping, Weak::new()));
        }
        let for_writing = access.contains(Access::LOCAL_WRITE);
        let usable = plain().prefetch(0, len as u64, for_writing).is_ok();
        let need = if for_writing { "writable" } else { "readable" };
        ensure!(usable, EFAULT, "the {len} bytes at {addr:p} are not all mapped and {need}");
        // Strict mode makes a report of its own.
        let is_strict = engine.adapter.limits().strict;
        let memory = Arc::new(plain().watched_by(MappedPages::watch(base..base + len, !is_strict)?));
        if !is_strict {
            return Ok((Mapping::new(memory, iova, access)?, Weak::new()));
        }
        let pinned = Arc::new(PinnedMemory::new(memory, base, replaced.upgrade().as_deref()));
        Ok((Mapping::new(pinned.clone(), iova, access)?, Arc::downgrade(&pinned)))
    }

    /// Registers every address, for local work requests only.
    ///
    /// # Safety
    ///
    /// What a request names with its key must stay mapped, and otherwise unused, until it completes.
    #[allow(unsafe_code)]
    pub(crate) unsafe fn register_all_memory(&self) -> Result<MemoryRegion> {
        // SAFETY: with no remote rights, only such requests reach the memory.
        let memory = unsafe { UserMemory::new(0, usize::MAX, false, None) };
        self.insert(Mapping::new(Arc::new(memory), 0, Access::LOCAL_WRITE)?)
    }

    fn insert(&self, mapping: Mapping) -> Result<MemoryRegion> {
        let engine = self.context().present()?;
        let (ticket, iova) = (engine.quotas.regions.take(1)?, mapping.iova());
        let Lkey(value) = engine.adapter.keys().register(self.id(), mapping);
        Ok(MemoryRegion { key: Key { value, pd: self.clone(), _ticket: ticket }, iova, pinned: Weak::new() })
    }

    /// Makes a region for fast registration.
    pub fn create_fast_region(&self) -> Result<FastRegion> {
        let engine = self.context().present()?;
        let ticket = engine.quotas.regions.take(1)?;
        Ok(FastRegion(Key {
            value: engine.adapter.keys().allocate_region(self.id()).0,
            pd: self.clone(),
            _ticket: ticket,
        }))
    }

    /// Makes a memory window, not yet bound.
    pub fn create_window(&self, kind: WindowType) -> Result<MemoryWindow> {
        let engine = self.context().present()?;
        let ticket = engine.quotas.windows.take(1)?;
        let Rkey(value) = engine.adapter.keys().allocate_window(self.id(), kind);
        Ok(MemoryWindow(Key { value, pd: self.clone(), _ticket: ticket }))
    }

    /// Checks that `sge` lies in an on-demand region and, if `fault_in`, makes its pages present.
    pub fn prefetch(&self, sge: &Sge, for_writing: bool, fault_in: bool) -> Result<()> {
        let need = Access::ON_DEMAND | if for_writing { Access::LOCAL_WRITE } else { Access::empty() };
        let present =
            self.context().engine()?.adapter.keys().with_range(self.id(), sge, need, |memory, offset| {
                !fault_in || memory.prefetch(offset, sge.length.into(), for_writing).is_ok()
            })?;
        ensure!(present, EFAULT, "the {} bytes at {:#x} are not all mapped", sge.length, sge.addr);
        Ok(())
    }
}

impl MemoryRegion {
    /// The key for local work requests.
    pub fn lkey(&self) -> Lkey {
        Lkey(self.key.value)
    }

    /// The key for peers.
    pub fn rkey(&self) -> Rkey {
        Rkey(self.key.value)
    }

    /// Returns the scatter/gather entry for `length` bytes of the region from `offset` on.
    pub fn sge(&self, offset: u64, length: u32) -> Sge {
        Sge { addr: self.iova.wrapping_add(offset), length, lkey: self.lkey() }
    }

    /// Returns the address and key of the byte at `offset`, for a peer's work request.
    pub fn remote(&self, offset: u64) -> RemoteAddress {
        RemoteAddress { addr: self.iova.wrapping_add(offset), rkey: self.rkey() }
    }

    /// Fails with `EBUSY` while windows are bound to the region. Dropping it regardless invalidates them.
    pub fn ensure_no_windows(&self) -> Result<()> {
        self.key
            .pd
            .context()
            .engine()
            .map_or(Ok(()), |engine| engine.adapter.keys().ensure_no_windows(self.lkey()))
    }

    /// Changes the region's PD, memory and rights, and keeps its keys. On an error nothing has changed.
    ///
    /// # Safety
    ///
    /// The same as for [`Pd::register_raw`].
    #[allow(unsafe_code)]
    pub unsafe fn reregister_raw(
        &mut self,
        pd: &Pd,
        addr: *mut u8,
        len: usize,
        iova: u64,
        access: Access,
    ) -> Result<()> {
        self.key.pd.context().ensure_same(pd.context(), "protection domain")?;
        // SAFETY: the caller's promise is the same.
        let (mapping, pinned) = unsafe { pd.map(addr, len, iova, access, &self.pinned) }?;
        let iova = mapping.iova();
        let engine = pd.context().engine()?;
        engine.send_held();
        engine.adapter.reregister(self.lkey(), pd.id(), mapping)?;
        (self.key.pd, self.iova, self.pinned) = (pd.clone(), iova, pinned);
        Ok(())
    }
}

impl FastRegion {
    /// Returns the key of the latest [`Self::register`]. The local key has the same value.
    pub fn rkey(&self) -> Rkey {
        Rkey(self.0.value)
    }

    /// Advances to a new key, and returns the operation that registers `buffer` under it.
    pub fn register(&mut self, buffer: &Buffer, access: Access) -> Result<Operation> {
        let mapping = Mapping::new(buffer.share(), buffer.addr(), access)?;
        self.0.value = self.rkey().next().0;
        Ok(Operation::Register(self.rkey(), Arc::new(mapping)))
    }
}

impl MemoryWindow {
    /// Returns the window's initial key. Each bind assigns another, such as [`Rkey::next`].
    pub fn rkey(&self) -> Rkey {
        Rkey(self.0.value)
    }
}
