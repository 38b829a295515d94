//! Counting objects against the device's limits. It takes no lock of the device's, so it works in a forked child.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rxe_core::allocation::ensure_room;
use rxe_core::{Limits, ensure};

use crate::Result;

#[derive(Clone)]
pub struct Quota {
    what: &'static str,
    most: u64,
    used: Arc<AtomicU64>,
}

/// A share of a quota, which is returned when this is dropped.
pub struct Ticket {
    amount: u64,
    used: Arc<AtomicU64>,
}

impl Quota {
    fn new(what: &'static str, most: impl Into<u64>) -> Self {
        Self { what, most: most.into(), used: Arc::default() }
    }

    pub fn take(&self, amount: u64) -> Result<Ticket> {
        let Self { what, most, used } = self;
        ensure_room(0)?;
        let taken =
            used.fetch_update(Relaxed, Relaxed, |used| used.checked_add(amount).filter(|sum| sum <= most));
        ensure!(taken.is_ok(), ENOMEM, "the device has {most} {what} in all; free some");
        Ok(Ticket { amount, used: used.clone() })
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.used.fetch_sub(self.amount, Relaxed);
    }
}

pub struct Quotas {
    pub pds: Quota,
    /// The PDs that librdmacm creates for its ids. They are counted apart, since the program need not destroy
    /// them.
    pub default_pds: Quota,
    pub cqs: Quota,
    pub srqs: Quota,
    pub regions: Quota,
    pub windows: Quota,
    pub address_handles: Quota,
    pub device_memory: Quota,
}

impl Quotas {
    /// Returns each kind of object that the program still holds, with its count.
    pub fn in_use(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let Self { pds, cqs, srqs, regions, windows, address_handles, device_memory, .. } = self;
        let all = [cqs, srqs, regions, windows, address_handles, pds, device_memory];
        all.into_iter().map(|quota| (quota.what, quota.used.load(Relaxed))).filter(|&(_, used)| used > 0)
    }

    pub fn new(limits: &Limits) -> Self {
        Self {
            pds: Quota::new("protection domains", limits.pds),
            default_pds: Quota::new("default protection domains", limits.pds),
            cqs: Quota::new("CQs", limits.cqs),
            srqs: Quota::new("SRQs", limits.srqs),
            regions: Quota::new("memory regions", limits.regions),
            windows: Quota::new("memory windows", limits.regions),
            address_handles: Quota::new("address handles", limits.address_handles),
            device_memory: Quota::new("bytes of device memory", limits.device_memory),
        }
    }
}
