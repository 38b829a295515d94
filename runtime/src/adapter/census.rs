//! A snapshot of the whole adapter, for `urxe stat`.

use std::sync::Arc;

use rxe_core::inspect::Snapshot;
use rxe_core::{Counters, Cq, Instant, PdId, Srq, WeakMap};

use super::Adapter;
use crate::os::sync::Mutex;

/// The objects of one kind, numbered from 1 in the order in which they were made.
pub struct Numbered<T>(Mutex<(u64, WeakMap<u64, T>)>);

impl<T> Default for Numbered<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Numbered<T> {
    /// Adds an object, and returns its number.
    pub fn add(&self, object: &Arc<T>) -> u64 {
        let (count, objects) = &mut *self.0.lock();
        *count += 1;
        objects.get_or_insert(*count, || object.clone());
        *count
    }

    pub fn living(&self) -> Vec<(u64, Arc<T>)> {
        self.0.lock().1.iter().map(|(number, object, ())| (number, object)).collect()
    }
}

/// A list of the device's PDs, CQs and SRQs, including those that no QP refers to.
#[derive(Default)]
pub struct Census {
    pub pds: Numbered<PdId>,
    pub cqs: Numbered<Cq>,
    pub srqs: Numbered<Srq>,
}

impl Adapter {
    /// Takes a snapshot. A program may hang while it holds a lane's lock, so this only tries locks. After
    /// each failed try it calls `wait`, and skips the lane if that returns false.
    pub fn inspect(&self, census: &Census, now: Instant, mut wait: impl FnMut() -> bool) -> Snapshot {
        Snapshot::take(&census.cqs.living(), &census.srqs.living(), now, |snapshot, ids| {
            let mut counters = Counters::default();
            for cell in &self.lanes {
                let mut tries =
                    std::iter::once(true).chain(std::iter::repeat_with(&mut wait)).take_while(|&again| again);
                match tries.find_map(|_| cell.try_lock()) {
                    Some(mut lane) => {
                        counters.add(lane.counters());
                        snapshot.qps.extend(lane.inspect(ids));
                        snapshot.peers.extend(lane.inspect_peers(now));
                    }
                    None => snapshot.incomplete = true,
                }
            }
            snapshot.counters = counters.iter().map(|(name, count)| (name.into(), count)).collect();
            snapshot.work = counters.totals.into();
        })
    }
}
