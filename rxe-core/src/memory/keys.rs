//! The table of memory keys.
//!
//! A key is a random 24-bit index and an 8-bit tag. Every copy runs either under the table's lock or from a
//! lane's [cache](super::KeyCache), so once a key is removed from both, its memory is never touched again.

use std::collections::hash_map::Entry as Slot;
use std::ops::Range;
use std::sync::Arc;

use super::loans::{Ledger, Loan, Purpose, Span};
use super::table::{Accessor, Entry, KeyTable, Kind, Violation, index, violation};
use super::{Access, Mapping, Memory, PdId};
use crate::secret::Secrets;
use crate::{Bind, Error, Flush, Lkey, Qpn, RemoteAddress, Result, Rkey, Sge, Share, Shared, WindowType};

/// All regions and windows of a device.
pub struct Keys {
    pub(super) table: Box<dyn Shared<KeyTable>>,
    secrets: Secrets,
    ledger: Option<Arc<Ledger>>,
}

/// The verbs.
impl Keys {
    pub fn new(seed: u128, ledger: Option<Arc<Ledger>>, share: Share<KeyTable>) -> Self {
        Self { table: share(KeyTable::default()), secrets: Secrets::new(seed), ledger }
    }

    #[inline]
    pub(crate) fn ledger(&self) -> Option<&Arc<Ledger>> {
        self.ledger.as_ref()
    }

    fn watched(&self, mapping: Mapping) -> Mapping {
        match &self.ledger {
            Some(ledger) => ledger.watch(mapping),
            None => mapping,
        }
    }

    /// Makes the ledger stop using the memory of the region `key`, which is about to be released.
    fn forget(&self, table: &KeyTable, key: u32) {
        let memory = || table.entries.get(&index(key))?.mapping.as_ref()?.unwatched.as_ref();
        if let Some((ledger, memory)) = self.ledger.as_ref().and_then(|ledger| Some((ledger, memory()?))) {
            ledger.forget(memory);
        }
    }

    /// Adds an entry under a random key. The device's limits keep the table sparse, so a free index is soon
    /// found.
    fn insert(&self, pd: PdId, kind: Kind, mapping: Option<Mapping>) -> u32 {
        self.table.write(|table| {
            loop {
                let key = self.secrets.draw();
                // Programs use zero and all ones for "no key".
                if let (1..0xff_ffff, Slot::Vacant(slot)) = (index(key), table.entries.entry(index(key))) {
                    slot.insert(Entry { key, pd, kind, mapping, bound: None });
                    return key;
                }
            }
        })
    }

    /// Registers a region. Its one key serves as both local and remote key.
    pub fn register(&self, pd: PdId, mapping: Mapping) -> Lkey {
        Lkey(self.insert(pd, Kind::Region, Some(self.watched(mapping))))
    }

    /// Allocates a region for fast registration, which is invalid until a work request gives it memory.
    pub fn allocate_region(&self, pd: PdId) -> Rkey {
        Rkey(self.insert(pd, Kind::FastRegion, None))
    }

    pub fn allocate_window(&self, pd: PdId, kind: WindowType) -> Rkey {
        Rkey(self.insert(pd, Kind::Window(kind), None))
    }

    /// Changes a region, keeping its key.
    pub fn reregister(&self, key: Lkey, pd: PdId, mapping: Mapping) -> Result<()> {
        self.table.write(|table| {
            table.ensure_no_windows(key.0)?;
            self.forget(table, key.0);
            if let Some(entry) = table.entries.get_mut(&index(key.0)) {
                (entry.pd, entry.mapping) = (pd, Some(self.watched(mapping)));
            }
            Ok(())
        })
    }

    /// Returns the PD and the length of each region.
    pub fn regions(&self) -> Vec<(PdId, u64)> {
        let describe = |entry: &Entry| (entry.pd, entry.mapping.as_ref().map_or(0, |mapping| mapping.length));
        let is_region = |entry: &&Entry| !matches!(entry.kind, Kind::Window(_));
        self.table.read(|table| table.entries.values().filter(is_region).map(describe).collect())
    }

    /// Fails while windows are bound to the region.
    pub fn ensure_no_windows(&self, key: Lkey) -> Result<()> {
        self.table.read(|table| table.ensure_no_windows(key.0))
    }

    /// Removes a region or a window. Windows that are bound to the region become invalid.
    pub fn remove(&self, key: u32) {
        self.table.write(|table| {
            self.forget(table, key);
            table.invalidate(index(key));
            let windows: Vec<_> = table.windows_of(key).collect();
            for window in windows {
                table.invalidate(window);
            }
            table.entries.remove(&index(key));
        })
    }

    /// Like [`Ledger::lend`]. An invalid entry is skipped, since its request will fail.
    pub(crate) fn lend(
        &self,
        ledger: &Arc<Ledger>,
        by: Accessor,
        sges: &[Sge],
        purpose: Purpose,
        wr_id: u64,
    ) -> (Loan, Option<u64>) {
        let need = if purpose == Purpose::Send { Access::empty() } else { Access::LOCAL_WRITE };
        self.table.read(|table| {
            let span = |sge: &Sge| {
                let len = sge.length.into();
                let (mapping, offset) = table.resolve(sge.lkey.0, by, need, sge.addr, len).ok()?;
                Some(Span { memory: mapping.unwatched.clone()?, offset, len })
            };
            ledger.lend(sges.iter().filter(|sge| sge.length > 0).filter_map(span).collect(), purpose, wr_id)
        })
    }

    /// Checks that `sge` lies in a region of `pd` with the rights `need`, and calls `touch` with the memory
    /// and offset.
    pub fn with_range<R>(
        &self,
        pd: PdId,
        sge: &Sge,
        need: Access,
        touch: impl FnOnce(&dyn Memory, u64) -> R,
    ) -> Result<R> {
        self.table.read(|table| {
            let by = Accessor { pd, qpn: Qpn::default() };
            let refuse = |violation: Violation| Error::new(libc::EFAULT, violation.to_string());
            let (mapping, offset) =
                table.resolve(sge.lkey.0, by, need, sge.addr, sge.length.into()).map_err(refuse)?;
            Ok(touch(&*mapping.memory, offset))
        })
    }
}

/// Work requests that concern a key as a whole.
impl Keys {
    pub(crate) fn bind(&self, by: Accessor, bind: &Bind) -> Result<(), Violation> {
        self.table.write(|table| {
            let key = bind.rkey.0;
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
            let mapping = Mapping {
                memory: region.memory.clone(),
                unwatched: None,
                offset,
                iova,
                length: bind.length,
                access: bind.access,
            };
            table.validate(key, Some(mapping), Some((index(bind.region.0), by.qpn)));
            Ok(())
        })
    }

    pub(crate) fn fast_register(
        &self,
        by: Accessor,
        Rkey(key): Rkey,
        mapping: &Mapping,
    ) -> Result<(), Violation> {
        self.table.write(|table| {
            match table.indexed(key, by.pd)? {
                Entry { kind: Kind::FastRegion, mapping: None, .. } => {}
                Entry { kind: Kind::FastRegion, .. } => return violation(key, "is still valid"),
                _ => return violation(key, "is not for fast registration"),
            }
            // A work request may invalidate a fast region at any time, so the ledger does not track buffers
            // in it.
            table.validate(key, Some(Mapping { unwatched: None, ..self.watched(mapping.clone()) }), None);
            Ok(())
        })
    }

    pub(crate) fn invalidate(&self, by: Accessor, Rkey(key): Rkey) -> Result<(), Violation> {
        self.table.write(|table| {
            let entry = table.indexed(key, by.pd)?;
            match entry.kind {
                Kind::Region | Kind::Window(WindowType::One) => {
                    return violation(key, "cannot be invalidated");
                }
                _ if table.windows_of(key).next().is_some() => return violation(key, "has windows bound"),
                // Allow a repeated invalidation, which storage protocols send when unsure whether the peer
                // has done it.
                Kind::FastRegion if entry.key == key => {}
                _ => drop(table.valid(key, by)?),
            }
            table.invalidate(index(key));
            Ok(())
        })
    }

    /// Checks a FLUSH, and returns the memory and range that it covers.
    pub(crate) fn flushed_range(
        &self,
        by: Accessor,
        remote: RemoteAddress,
        flush: &Flush,
        need: Access,
    ) -> Result<(Arc<dyn Memory>, Range<u64>), Violation> {
        self.table.read(|table| {
            let key = remote.rkey.0;
            let whole = table.valid(key, by)?;
            let (addr, length) = if flush.whole_region {
                (whole.iova, whole.length)
            } else {
                (remote.addr, flush.length.into())
            };
            let (mapping, at) = table.resolve(key, by, need, addr, length)?;
            Ok((mapping.memory.clone(), at..at + length))
        })
    }
}
