//! A snapshot of the whole adapter.

use super::Hca;
use rxe_core::inspect::{Census, Snapshot};
use rxe_core::{Counters, Instant};

impl Hca {
    /// A program may hang with a lane locked. So `wait` is called whenever one is, and if it gives
    /// false that lane is left out.
    pub fn inspect(&self, census: &Census, now: Instant, mut wait: impl FnMut() -> bool) -> Snapshot {
        census.take(now, |snapshot, ids| {
            let mut counters = Counters::default();
            for cell in &self.lanes {
                let mut tries =
                    std::iter::once(true).chain(std::iter::repeat_with(&mut wait)).take_while(|&again| again);
                match tries.find_map(|_| cell.try_lock()) {
                    Some(lane) => {
                        counters.add(&lane.out.counters);
                        snapshot.qps.extend(lane.qps().map(|qp| qp.inspect(ids)));
                    }
                    None => snapshot.incomplete = true,
                }
            }
            snapshot.counters = counters.iter().map(|(name, count)| (name.into(), count)).collect();
        })
    }
}
