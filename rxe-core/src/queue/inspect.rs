//! Taking snapshots of CQs and SRQs.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Cq, Srq};
use crate::inspect::{Completions, CqSnapshot, Ids, Queue, Snapshot, SrqSnapshot, Use};
use crate::{Completion, CompletionKind, Instant, Qpn, Status};

/// How many `wr_id`s of one work queue a snapshot names.
const WR_IDS: usize = 16;

impl Snapshot {
    /// Takes a snapshot of these numbered CQs and SRQs. `add_qps` adds the QPs and peers to it.
    pub fn take(
        cqs: &[(u64, Arc<Cq>)],
        srqs: &[(u64, Arc<Srq>)],
        now: Instant,
        add_qps: impl FnOnce(&mut Self, &Ids),
    ) -> Self {
        let of_cqs = cqs.iter().map(|(id, cq)| (Arc::as_ptr(cq).addr(), *id));
        let ids = Ids(of_cqs.chain(srqs.iter().map(|(id, srq)| (Arc::as_ptr(srq).addr(), *id))).collect());
        let mut snapshot = Snapshot {
            cqs: cqs.iter().map(|(id, cq)| CqSnapshot::new(*id, cq, now)).collect(),
            srqs: srqs.iter().map(|(id, srq)| SrqSnapshot::new(*id, srq, &ids)).collect(),
            ..Snapshot::default()
        };
        add_qps(&mut snapshot, &ids);
        snapshot.qps.sort_unstable_by_key(|qp| qp.qpn);
        // Remove duplicates, since each lane lists every peer that it has QPs to.
        snapshot.peers.sort_by_key(|peer| (peer.address, peer.first_qpn));
        snapshot.peers.dedup_by_key(|peer| (peer.address, peer.first_qpn));
        if !snapshot.incomplete {
            snapshot.count_users();
        }
        snapshot
    }

    fn count_users(&mut self) {
        let of_qps =
            self.qps.iter().flat_map(|qp| [qp.send_cq, qp.recv_cq.filter(|&cq| Some(cq) != qp.send_cq)]);
        let mut users = HashMap::<u64, u64>::new();
        of_qps
            .chain(self.srqs.iter().map(|srq| srq.cq))
            .flatten()
            .for_each(|cq| *users.entry(cq).or_default() += 1);
        self.cqs.iter_mut().for_each(|cq| cq.users = Some(users.get(&cq.id).copied().unwrap_or(0)));
    }
}

impl CqSnapshot {
    fn new(id: u64, cq: &Cq, now: Instant) -> Self {
        let capacity = cq.capacity();
        let (entries, waiting) = cq.inspect(|ready, waiting| {
            (Completions::by_queue(ready, now), Completions::by_queue(waiting, now))
        });
        let used = entries.iter().map(|queue| queue.count as u32).sum();
        Self { id, slots: Use { used, capacity }, users: None, awaited: cq.take_awaited(), entries, waiting }
    }
}

impl Completions {
    /// Groups completions by work queue. The queue with the oldest completion comes first.
    fn by_queue<'a>(completions: impl Iterator<Item = &'a Completion>, now: Instant) -> Vec<Self> {
        let (mut groups, mut places) = (Vec::new(), HashMap::<(Qpn, Queue), usize>::new());
        for &Completion { qpn, kind, wr_id, status, timestamp, .. } in completions {
            let is_receive = matches!(kind, CompletionKind::Receive | CompletionKind::ReceiveWrite);
            let queue = if is_receive { Queue::Recv } else { Queue::Send };
            let place = *places.entry((qpn, queue)).or_insert(groups.len());
            if place == groups.len() {
                let seconds = (now - Instant::from_nanos(timestamp)).as_millis() as f64 / 1e3;
                groups.push(Self {
                    qpn: qpn.get(),
                    queue,
                    count: 0,
                    failed: 0,
                    wr_ids: Vec::new(),
                    last_wr_id: 0,
                    seconds,
                });
            }
            groups[place].add(wr_id, status);
        }
        groups
    }

    fn add(&mut self, wr_id: u64, status: Status) {
        self.count += 1;
        self.failed += u64::from(status != Status::Success);
        self.wr_ids.extend((self.wr_ids.len() < WR_IDS).then_some(wr_id));
        self.last_wr_id = wr_id;
    }
}

impl SrqSnapshot {
    fn new(id: u64, srq: &Srq, ids: &Ids) -> Self {
        let attr = srq.attr();
        let slots = Use { used: srq.slots.used(), capacity: attr.max_wr };
        Self {
            id,
            slots,
            available: srq.available(),
            limit: attr.limit,
            cq: ids.of(srq.cq.as_ref()),
            pd: srq.pd.0,
        }
    }
}
