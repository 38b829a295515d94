//! The data path's access to registered memory.
//!
//! Each lane caches the regions that it has recently used, as a card caches its protection table, so a copy
//! touches no state that lanes share. Whoever changes a region must evict it from every lane. Windows and
//! fast regions are changed by work requests inside a lane, which cannot reach other lanes, so they are never
//! cached.

use std::ops::{Deref, Range};
use std::sync::Arc;

use super::table::{Accessor, Entry, Kind, Violation, index, unmapped};
use super::{Access, Carry, Fault, Keys, Memory};
use crate::wire::Reth;
use crate::{RemoteAddress, Sge};

const REGIONS: usize = 64;

pub(crate) struct KeyCache {
    keys: Arc<Keys>,
    regions: [Option<Entry>; REGIONS],
}

impl Deref for KeyCache {
    type Target = Arc<Keys>;

    fn deref(&self) -> &Arc<Keys> {
        &self.keys
    }
}

impl KeyCache {
    pub fn new(keys: Arc<Keys>) -> Self {
        Self { keys, regions: [const { None }; REGIONS] }
    }

    pub fn evict(&mut self, key: u32) {
        self.regions[index(key) as usize % REGIONS].take_if(|region| region.key == key);
    }

    /// Checks a whole scatter/gather list, so that no part of a message with a wrong key is sent.
    pub fn check_local(&mut self, by: Accessor, sges: &[Sge], need: Access) -> Result<(), Violation> {
        self.walk(by, sges, need, 0, usize::MAX, |_, _, _| Ok(()))
    }

    /// Fills `into` from `offset` bytes into the list.
    #[inline]
    pub fn gather(
        &mut self,
        by: Accessor,
        sges: &[Sge],
        offset: u32,
        into: &mut [u8],
    ) -> Result<(), Violation> {
        self.walk(by, sges, Access::empty(), offset, into.len(), |memory, at, part| {
            memory.read(at, &mut into[part])
        })
    }

    /// Places a packet's bytes at `offset` bytes into the list.
    #[inline]
    pub fn scatter(
        &mut self,
        by: Accessor,
        sges: &[Sge],
        offset: u32,
        from: &[u8],
        is_last: bool,
        carry: &mut Carry,
    ) -> Result<(), Violation> {
        let keep = if is_last { 0 } else { past_alignment(sges, offset + from.len() as u32) };
        carry.place(offset, from, keep, |offset, from| {
            self.walk(by, sges, Access::LOCAL_WRITE, offset, from.len(), |memory, at, part| {
                memory.write(at, &from[part])
            })
        })
    }

    /// Places a packet's bytes at `offset` bytes into a WRITE, if the peer may write the WRITE's whole range.
    #[inline]
    pub fn write_remote(
        &mut self,
        by: Accessor,
        Reth { remote, length }: Reth,
        offset: u32,
        from: &[u8],
        carry: &mut Carry,
    ) -> Result<(), Violation> {
        let end = offset + from.len() as u32;
        let keep = if end == length { 0 } else { remote.addr.wrapping_add(end.into()) as usize % 8 };
        self.remote(by, remote, length, Access::REMOTE_WRITE, |memory, at| {
            carry
                .place(offset, from, keep, |offset, from| memory.write_for_peer(at + u64::from(offset), from))
        })
    }

    /// Checks a peer's access to `length` bytes, and then calls `touch` with the memory and their offset.
    #[inline]
    pub fn remote<R: Default>(
        &mut self,
        by: Accessor,
        RemoteAddress { addr, rkey }: RemoteAddress,
        length: u32,
        need: Access,
        touch: impl FnOnce(&dyn Memory, u64) -> Result<R, Fault>,
    ) -> Result<R, Violation> {
        // InfiniBand checks no key for an empty access.
        if length == 0 { Ok(R::default()) } else { self.access(rkey.0, by, need, addr, length.into(), touch) }
    }

    #[inline]
    fn walk(
        &mut self,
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
                self.access(sge.lkey.0, by, need, addr, count as u64, |memory, at| {
                    copy(memory, at, done..done + count)
                })?;
                done += count;
            }
        }
        Ok(())
    }

    /// Checks key, protection domain, rights and bounds, and only then calls `touch` on the memory.
    #[inline]
    fn access<R>(
        &mut self,
        key: u32,
        by: Accessor,
        need: Access,
        addr: u64,
        length: u64,
        touch: impl FnOnce(&dyn Memory, u64) -> Result<R, Fault>,
    ) -> Result<R, Violation> {
        let through = |entry: &Entry| {
            let (mapping, at) = entry.resolve(key, by, need, addr, length)?;
            touch(&*mapping.memory, at).or_else(|Fault| unmapped(key))
        };
        match &mut self.regions[index(key) as usize % REGIONS] {
            Some(region) if (region.key, region.pd) == (key, by.pd) => through(region),
            slot => self.keys.table.read(|table| {
                let entry = table.indexed(key, by.pd)?;
                if entry.kind == Kind::Region {
                    *slot = Some(entry.clone());
                }
                through(entry)
            }),
        }
    }
}

/// Returns how far the byte at `offset` in the list lies past an 8-byte boundary, counting only within its
/// entry.
#[inline]
fn past_alignment(sges: &[Sge], mut offset: u32) -> usize {
    for sge in sges {
        if offset < sge.length {
            return (sge.addr.wrapping_add(offset.into()) % 8).min(offset.into()) as usize;
        }
        offset -= sge.length;
    }
    0
}
