//! The table of memory keys.
//!
//! A key is a random 24-bit index and an 8-bit tag. Every copy runs under the table's read lock,
//! so once a key has been removed or invalidated, its memory is never touched again.

use std::collections::hash_map::Entry as Slot;
use std::ops::Range;

use super::{Access, Fault, Mapping, Memory, PdId};
use crate::secret::Secrets;
use crate::sync::{NumberMap, RwLock, RwLockReadGuard};
use crate::{Bind, Error, Flush, Lkey, Qpn, RemoteAddress, Result, Rkey, Sge, WindowType, ensure};

/// Why an access was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("key {key:#010x} {cause}")]
pub(crate) struct Violation {
    key: u32,
    cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
enum Cause {
    #[error("{0}")]
    Is(&'static str),
    #[error("lacks {0:?}")]
    Lacks(Access),
    #[error("does not cover {length} bytes at {addr:#x}")]
    Bounds { addr: u64, length: u64 },
}

fn violation<T>(key: u32, cause: &'static str) -> Result<T, Violation> {
    Err(Violation { key, cause: Cause::Is(cause) })
}

/// The QP on whose behalf memory is touched.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Accessor {
    pub pd: PdId,
    pub qpn: Qpn,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Region,
    FastRegion,
    Window(WindowType),
}

struct Entry {
    key: u32,
    pd: PdId,
    kind: Kind,
    /// None while the key is invalid.
    mapping: Option<Mapping>,
    /// Of a region: how many windows are bound to it.
    windows: u32,
    /// Of a bound window: its region's index, and the QP that bound it.
    bound: Option<(u32, Qpn)>,
}

const fn index(key: u32) -> u32 {
    key >> 8
}

#[derive(Default)]
struct Table(NumberMap<u32, Entry>);

impl Table {
    /// The entry with the index of `key`, whatever its tag.
    fn indexed(&self, key: u32, pd: PdId) -> Result<&Entry, Violation> {
        match self.0.get(&index(key)) {
            Some(entry) if entry.pd == pd => Ok(entry),
            Some(_) => violation(key, "belongs to another protection domain"),
            None => violation(key, "is not registered"),
        }
    }

    #[inline]
    fn valid(&self, key: u32, by: Accessor) -> Result<(&Entry, &Mapping), Violation> {
        let entry = self.indexed(key, by.pd)?;
        match (&entry.mapping, entry.kind, entry.bound) {
            _ if entry.key != key => violation(key, "has the wrong low byte"),
            (None, ..) => violation(key, "is not valid now"),
            (_, Kind::Window(WindowType::Two), Some((_, qpn))) if qpn != by.qpn => {
                violation(key, "is a window bound through another QP")
            }
            (Some(mapping), ..) => Ok((entry, mapping)),
        }
    }

    /// Checks key, protection domain, rights and bounds, and gives the memory and the offset in it.
    #[inline]
    fn resolve(
        &self,
        key: u32,
        by: Accessor,
        need: Access,
        addr: u64,
        length: u64,
    ) -> Result<(&Mapping, u64), Violation> {
        let (entry, mapping) = self.valid(key, by)?;
        let is_local = Access::LOCAL_WRITE.union(Access::MW_BIND).contains(need);
        if is_local && matches!(entry.kind, Kind::Window(_)) {
            return violation(key, "is a window, which has no local key");
        }
        if !mapping.access.contains(need) {
            return Err(Violation { key, cause: Cause::Lacks(need - mapping.access) });
        }
        let offset =
            mapping.locate(addr, length).ok_or(Violation { key, cause: Cause::Bounds { addr, length } })?;
        Ok((mapping, offset))
    }

    fn invalidate(&mut self, index: u32) {
        let bound = self.0.get_mut(&index).and_then(|entry| {
            entry.mapping = None;
            entry.bound.take()
        });
        if let Some(region) = bound.and_then(|(region, _)| self.0.get_mut(&region)) {
            region.windows -= 1;
        }
    }

    fn validate(&mut self, key: u32, mapping: Option<Mapping>, bound: Option<(u32, Qpn)>) {
        self.invalidate(index(key));
        if let Some(entry) = self.0.get_mut(&index(key)) {
            (entry.key, entry.mapping, entry.bound) = (key, mapping, bound);
        }
        if let Some(region) = bound.and_then(|(region, _)| self.0.get_mut(&region)) {
            region.windows += 1;
        }
    }

    fn ensure_no_windows(&self, key: u32) -> Result<()> {
        let windows = self.0.get(&index(key)).map_or(0, |entry| entry.windows);
        ensure!(windows == 0, EBUSY, "region {key:#010x} has {windows} windows bound; unbind them first");
        Ok(())
    }
}

/// All regions and windows of a device.
pub struct Keys {
    table: RwLock<Table>,
    secrets: Secrets,
}

/// The verbs.
impl Keys {
    pub(crate) fn new(seed: u128) -> Self {
        Self { table: RwLock::default(), secrets: Secrets::new(seed) }
    }

    /// The device's limits keep the table sparse, so a free index is soon found.
    fn insert(&self, pd: PdId, kind: Kind, mapping: Option<Mapping>) -> u32 {
        let mut table = self.table.write();
        loop {
            let key = self.secrets.draw();
            // Programs use zero and all ones for "no key".
            if let (1..0xff_ffff, Slot::Vacant(slot)) = (index(key), table.0.entry(index(key))) {
                slot.insert(Entry { key, pd, kind, mapping, windows: 0, bound: None });
                return key;
            }
        }
    }

    /// Registers a region. Its one key serves as both local and remote key.
    pub fn register(&self, pd: PdId, mapping: Mapping) -> Lkey {
        Lkey(self.insert(pd, Kind::Region, Some(mapping)))
    }

    /// Makes a region that is invalid until a work request gives it memory.
    pub fn allocate_region(&self, pd: PdId) -> Rkey {
        Rkey(self.insert(pd, Kind::FastRegion, None))
    }

    pub fn allocate_window(&self, pd: PdId, kind: WindowType) -> Rkey {
        Rkey(self.insert(pd, Kind::Window(kind), None))
    }

    /// Changes a region, keeping its key.
    pub fn reregister(&self, key: Lkey, pd: PdId, mapping: Mapping) -> Result<()> {
        let mut table = self.table.write();
        table.ensure_no_windows(key.0)?;
        if let Some(entry) = table.0.get_mut(&index(key.0)) {
            (entry.pd, entry.mapping) = (pd, Some(mapping));
        }
        Ok(())
    }

    /// Fails while windows are bound to the region.
    pub fn ensure_no_windows(&self, key: Lkey) -> Result<()> {
        self.table.read().ensure_no_windows(key.0)
    }

    /// Removes a region or a window. Windows that are bound to the region become invalid.
    pub fn remove(&self, key: u32) {
        let mut table = self.table.write();
        table.invalidate(index(key));
        if table.0.remove(&index(key)).is_some_and(|entry| entry.windows > 0) {
            for window in table.0.values_mut() {
                if window.bound.take_if(|(region, _)| *region == index(key)).is_some() {
                    window.mapping = None;
                }
            }
        }
    }

    /// Checks that `sge` lies in a region of `pd` with the rights `need`, and gives `touch` its bytes' place.
    pub fn with_range<R>(
        &self,
        pd: PdId,
        sge: &Sge,
        need: Access,
        touch: impl FnOnce(&dyn Memory, u64) -> R,
    ) -> Result<R> {
        let table = self.table.read();
        let by = Accessor { pd, qpn: Qpn::default() };
        let refuse = |violation: Violation| Error::new(libc::EFAULT, violation.to_string());
        let (mapping, offset) =
            table.resolve(sge.lkey.0, by, need, sge.addr, sge.length.into()).map_err(refuse)?;
        Ok(touch(&*mapping.memory, offset))
    }
}

/// Work requests that change keys.
impl Keys {
    pub(crate) fn bind(&self, by: Accessor, bind: &Bind) -> Result<(), Violation> {
        let (mut table, key) = (self.table.write(), bind.rkey.0);
        let window = table.indexed(key, by.pd)?;
        let zero_based = bind.access.contains(Access::ZERO_BASED);
        match window.kind {
            Kind::Window(WindowType::One) if zero_based => {
                return violation(key, "is of type 1, so not zero-based");
            }
            Kind::Window(WindowType::One) if bind.length == 0 => {
                table.validate(key, None, None);
                return Ok(());
            }
            Kind::Window(WindowType::Two) if window.mapping.is_some() => {
                return violation(key, "is bound already");
            }
            Kind::Window(WindowType::Two) if bind.length == 0 => {
                return violation(key, "is of type 2, so needs a length");
            }
            Kind::Window(_) => {}
            Kind::Region | Kind::FastRegion => return violation(key, "is no window"),
        }
        let need = Access::MW_BIND
            | if bind.access.lets_peers_write() { Access::LOCAL_WRITE } else { Access::empty() };
        let (region, offset) = table.resolve(bind.region.0, by, need, bind.addr, bind.length)?;
        let iova = if zero_based { 0 } else { bind.addr };
        let mapping =
            Mapping { memory: region.memory.clone(), offset, iova, length: bind.length, access: bind.access };
        table.validate(key, Some(mapping), Some((index(bind.region.0), by.qpn)));
        Ok(())
    }

    pub(crate) fn fast_register(
        &self,
        by: Accessor,
        Rkey(key): Rkey,
        mapping: &Mapping,
    ) -> Result<(), Violation> {
        let mut table = self.table.write();
        match table.indexed(key, by.pd)? {
            Entry { kind: Kind::FastRegion, mapping: None, .. } => {}
            Entry { kind: Kind::FastRegion, .. } => return violation(key, "is still valid"),
            _ => return violation(key, "is not for fast registration"),
        }
        table.validate(key, Some(mapping.clone()), None);
        Ok(())
    }

    pub(crate) fn invalidate(&self, by: Accessor, Rkey(key): Rkey) -> Result<(), Violation> {
        let mut table = self.table.write();
        let entry = table.indexed(key, by.pd)?;
        match entry.kind {
            Kind::Region | Kind::Window(WindowType::One) => return violation(key, "cannot be invalidated"),
            _ if entry.windows > 0 => return violation(key, "has windows bound"),
            // Storage protocols invalidate a region again when unsure whether the peer has.
            Kind::FastRegion if entry.key == key => {}
            _ => drop(table.valid(key, by)?),
        }
        table.invalidate(index(key));
        Ok(())
    }
}

/// The data path.
impl Keys {
    /// Checks a whole scatter/gather list, so that no part of a doomed message is sent.
    pub(crate) fn check_local(&self, by: Accessor, sges: &[Sge], need: Access) -> Result<(), Violation> {
        let table = self.table.read();
        let mut used = sges.iter().filter(|sge| sge.length > 0);
        used.try_for_each(|sge| table.resolve(sge.lkey.0, by, need, sge.addr, sge.length.into()).map(drop))
    }

    /// Takes the lock once for a run of packets.
    pub(crate) fn gatherer(&self) -> Gatherer<'_> {
        Gatherer(self.table.read())
    }

    /// Places `from` at `offset` bytes into the list.
    pub(crate) fn scatter(
        &self,
        by: Accessor,
        sges: &[Sge],
        offset: u32,
        from: &[u8],
    ) -> Result<(), Violation> {
        self.table.read().walk(by, sges, Access::LOCAL_WRITE, offset, from.len(), |memory, at, part| {
            memory.write(at, &from[part])
        })
    }

    /// Lets `touch` at the first of `length` bytes that a peer names, if it may have all of them.
    #[inline]
    pub(crate) fn remote<R: Default>(
        &self,
        by: Accessor,
        RemoteAddress { addr, rkey }: RemoteAddress,
        length: u32,
        need: Access,
        touch: impl FnOnce(&dyn Memory, u64) -> Result<R, Fault>,
    ) -> Result<R, Violation> {
        // InfiniBand checks no key for an empty access.
        if length == 0 {
            return Ok(R::default());
        }
        let table = self.table.read();
        let (mapping, at) = table.resolve(rkey.0, by, need, addr, length.into())?;
        touch(&*mapping.memory, at).or_else(|Fault| unmapped(rkey.0))
    }

    /// Writes are globally visible once they are placed, so only persistence takes work.
    pub(crate) fn flush(
        &self,
        by: Accessor,
        remote: RemoteAddress,
        flush: &Flush,
        need: Access,
    ) -> Result<(), Violation> {
        let (table, key) = (self.table.read(), remote.rkey.0);
        let (_, whole) = table.valid(key, by)?;
        let (addr, length) =
            if flush.whole_region { (whole.iova, whole.length) } else { (remote.addr, flush.length.into()) };
        let (mapping, at) = table.resolve(key, by, need, addr, length)?;
        if flush.persistent {
            mapping.memory.persist(at, length).or_else(|Fault| unmapped(key))
        } else {
            Ok(())
        }
    }
}

pub(crate) struct Gatherer<'a>(RwLockReadGuard<'a, Table>);

impl Gatherer<'_> {
    /// Fills `into` from `offset` bytes into the list.
    #[inline]
    pub fn gather(&self, by: Accessor, sges: &[Sge], offset: u32, into: &mut [u8]) -> Result<(), Violation> {
        self.0.walk(by, sges, Access::empty(), offset, into.len(), |memory, at, part| {
            memory.read(at, &mut into[part])
        })
    }
}

impl Table {
    #[inline]
    fn walk(
        &self,
        by: Accessor,
        sges: &[Sge],
        need: Access,
        mut skip: u32,
        len: usize,
        mut copy: impl FnMut(&dyn Memory, u64, Range<usize>) -> Result<(), Fault>,
    ) -> Result<(), Violation> {
        let mut done = 0;
        for sge in sges {
            let start = skip.min(sge.length);
            skip -= start;
            let count = (len - done).min((sge.length - start) as usize);
            if count > 0 {
                let addr = sge.addr.saturating_add(start.into());
                let (mapping, at) = self.resolve(sge.lkey.0, by, need, addr, count as u64)?;
                copy(&*mapping.memory, at, done..done + count).or_else(|Fault| unmapped(sge.lkey.0))?;
                done += count;
            }
        }
        Ok(())
    }
}

fn unmapped<T>(key: u32) -> Result<T, Violation> {
    violation(key, "covers memory that is not mapped for this access")
}
