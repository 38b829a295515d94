//! The table of memory keys.
//!
//! A key is a random 24-bit index and an 8-bit tag. Every copy runs under the table's read lock or
//! from a lane's [cache](super::KeyCache), so once a key is out of both, its memory is never touched again.

use std::collections::hash_map::Entry as Slot;

use super::table::{Accessor, Entry, Kind, Table, Violation, index, unmapped, violation};
use super::{Access, Fault, Mapping, Memory, PdId};
use crate::secret::Secrets;
use crate::sync::RwLock;
use crate::{Bind, Error, Flush, Lkey, Qpn, RemoteAddress, Result, Rkey, Sge, WindowType};

/// All regions and windows of a device.
pub struct Keys {
    pub(super) table: RwLock<Table>,
    secrets: Secrets,
}

/// The verbs.
impl Keys {
    pub fn new(seed: u128) -> Self {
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

    /// Fills `into` from `offset` bytes into `sge`, from outside any lane.
    pub fn peek(&self, by: Accessor, sge: &Sge, offset: u32, into: &mut [u8]) -> Option<()> {
        let table = self.table.read();
        let (mapping, at) =
            table.resolve(sge.lkey.0, by, Access::empty(), sge.addr, sge.length.into()).ok()?;
        mapping.memory.read(at + u64::from(offset), into).ok()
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

/// Work requests that concern a key as a whole.
impl Keys {
    pub fn bind(&self, by: Accessor, bind: &Bind) -> Result<(), Violation> {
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

    pub fn fast_register(&self, by: Accessor, Rkey(key): Rkey, mapping: &Mapping) -> Result<(), Violation> {
        let mut table = self.table.write();
        match table.indexed(key, by.pd)? {
            Entry { kind: Kind::FastRegion, mapping: None, .. } => {}
            Entry { kind: Kind::FastRegion, .. } => return violation(key, "is still valid"),
            _ => return violation(key, "is not for fast registration"),
        }
        table.validate(key, Some(mapping.clone()), None);
        Ok(())
    }

    pub fn invalidate(&self, by: Accessor, Rkey(key): Rkey) -> Result<(), Violation> {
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

    /// Writes are globally visible once they are placed, so only persistence takes work.
    pub fn flush(
        &self,
        by: Accessor,
        remote: RemoteAddress,
        flush: &Flush,
        need: Access,
    ) -> Result<(), Violation> {
        let (table, key) = (self.table.read(), remote.rkey.0);
        let whole = table.valid(key, by)?;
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
