//! What each key stands for, and the checks of an access through it.

use std::collections::BTreeSet;

use super::{Access, Mapping, PdId};
use crate::number_map::NumberMap;
use crate::{Qpn, Result, WindowType, ensure};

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

pub(super) fn violation<T>(key: u32, cause: &'static str) -> Result<T, Violation> {
    Err(Violation { key, cause: Cause::Is(cause) })
}

pub(super) fn unmapped<T>(key: u32) -> Result<T, Violation> {
    violation(key, "covers memory that is not mapped for this access")
}

/// The QP on whose behalf memory is touched.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Accessor {
    pub pd: PdId,
    pub qpn: Qpn,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Region,
    FastRegion,
    Window(WindowType),
}

#[derive(Clone)]
pub(super) struct Entry {
    pub key: u32,
    pub pd: PdId,
    pub kind: Kind,
    /// None while the key is invalid.
    pub mapping: Option<Mapping>,
    /// For a bound window: its region's index, and the QP that bound it.
    pub bound: Option<(u32, Qpn)>,
}

impl Entry {
    #[inline]
    fn valid(&self, key: u32, by: Accessor) -> Result<&Mapping, Violation> {
        match (&self.mapping, self.kind, self.bound) {
            _ if self.key != key => violation(key, "has the wrong low byte"),
            (None, ..) => violation(key, "is not valid now"),
            (_, Kind::Window(WindowType::Two), Some((_, qpn))) if qpn != by.qpn => {
                violation(key, "is a window bound through another QP")
            }
            (Some(mapping), ..) => Ok(mapping),
        }
    }

    /// Checks key, rights and bounds for a QP in the entry's PD, and returns the mapping and the offset in
    /// its memory.
    #[inline]
    pub fn resolve(
        &self,
        key: u32,
        by: Accessor,
        need: Access,
        addr: u64,
        length: u64,
    ) -> Result<(&Mapping, u64), Violation> {
        let mapping = self.valid(key, by)?;
        let is_local = Access::LOCAL_WRITE.union(Access::MW_BIND).contains(need);
        if is_local && matches!(self.kind, Kind::Window(_)) {
            return violation(key, "is a window, which has no local key");
        }
        if !mapping.access.contains(need) {
            return Err(Violation { key, cause: Cause::Lacks(need - mapping.access) });
        }
        let offset =
            mapping.locate(addr, length).ok_or(Violation { key, cause: Cause::Bounds { addr, length } })?;
        Ok((mapping, offset))
    }
}

pub(super) const fn index(key: u32) -> u32 {
    key >> 8
}

#[derive(Default)]
pub struct KeyTable {
    pub(super) entries: NumberMap<u32, Entry>,
    /// Pairs of a region's index and the index of a window that is bound to it.
    bindings: BTreeSet<(u32, u32)>,
}

impl KeyTable {
    /// Returns the entry with the index of `key`, whatever its tag.
    pub(super) fn indexed(&self, key: u32, pd: PdId) -> Result<&Entry, Violation> {
        match self.entries.get(&index(key)) {
            Some(entry) if entry.pd == pd => Ok(entry),
            Some(_) => violation(key, "belongs to another protection domain"),
            None => violation(key, "is not registered"),
        }
    }

    pub(super) fn valid(&self, key: u32, by: Accessor) -> Result<&Mapping, Violation> {
        self.indexed(key, by.pd)?.valid(key, by)
    }

    pub(super) fn resolve(
        &self,
        key: u32,
        by: Accessor,
        need: Access,
        addr: u64,
        length: u64,
    ) -> Result<(&Mapping, u64), Violation> {
        self.indexed(key, by.pd)?.resolve(key, by, need, addr, length)
    }

    pub(super) fn invalidate(&mut self, index: u32) {
        let bound = self.entries.get_mut(&index).and_then(|entry| {
            entry.mapping = None;
            entry.bound.take()
        });
        bound.inspect(|&(region, _)| _ = self.bindings.remove(&(region, index)));
    }

    pub(super) fn validate(&mut self, key: u32, mapping: Option<Mapping>, bound: Option<(u32, Qpn)>) {
        self.invalidate(index(key));
        if let Some(entry) = self.entries.get_mut(&index(key)) {
            (entry.key, entry.mapping, entry.bound) = (key, mapping, bound);
            self.bindings.extend(bound.map(|(region, _)| (region, index(key))));
        }
    }

    /// The indexes of the windows that are bound to the region `key`.
    pub(super) fn windows_of(&self, key: u32) -> impl Iterator<Item = u32> {
        self.bindings.range((index(key), 0)..=(index(key), u32::MAX)).map(|&(_, window)| window)
    }

    pub(super) fn ensure_no_windows(&self, key: u32) -> Result<()> {
        let windows = self.windows_of(key).count();
        ensure!(windows == 0, EBUSY, "region {key:#010x} has {windows} windows bound; unbind them first");
        Ok(())
    }
}
