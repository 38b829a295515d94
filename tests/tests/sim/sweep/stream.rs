//! A QP that keeps moving messages from a sender to the receiver, through memory that only counts.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rxe_core::{Fault, Lkey, Memory, Sge};

use crate::rig::{IOVA, PD};
use crate::shared::fixture::*;

/// The timeout and retries that most programs set: 67 ms, eight times.
const USUAL: Setup = Setup { depth: 64, timeout: 14, rd_atomic: 16, ..RC };

#[derive(Default)]
struct Counting(AtomicU64);

impl Memory for Counting {
    fn size(&self) -> u64 {
        1 << 30
    }

    fn read(&self, _: u64, _: &mut [u8]) -> Result<(), Fault> {
        Ok(())
    }

    fn write(&self, _: u64, from: &[u8]) -> Result<(), Fault> {
        self.0.fetch_add(from.len() as u64, Relaxed);
        Ok(())
    }

    fn update(&self, _: u64, _: &dyn Fn(u64) -> u64) -> Result<u64, Fault> {
        Ok(0)
    }
}

pub struct Stream {
    /// The requester's QP comes first.
    qps: [Qp; 2],
    operation: Operation,
    sge: Sge,
    target: Arc<Counting>,
}

impl Stream {
    /// The requester completes on `cq`. It is the receiver if the stream `reads`, and the sender otherwise.
    pub fn new([sender, receiver]: [&Host; 2], cq: &Cq, reads: bool, mtu: Mtu, length: u32) -> Self {
        let (setup, target) = (Setup { mtu, ..USUAL }, Arc::<Counting>::default());
        let mut ends = [(sender, Arc::default()), (receiver, target.clone())];
        ends.rotate_left(reads.into());
        let [local, remote] =
            ends.each_ref().map(|(host, memory)| host.expose(PD, memory.clone(), ALL_RIGHTS));
        let far_cq = ends[1].0.cq(1);
        let qps = [(ends[0].0, cq), (ends[1].0, &far_cq)]
            .map(|(host, cq)| host.qp(QpType::Rc, [cq; 2], None, setup.capacity(), 0).unwrap());
        for (own, other) in [(0, 1), (1, 0)] {
            let steps = setup.steps(ends[other].0.ip, qps[other].qpn());
            steps.iter().for_each(|step| qps[own].modify(step).unwrap());
        }
        let operation = if reads { Operation::Read(remote) } else { Operation::Write(remote, None) };
        Self { qps, operation, sge: Sge { addr: IOVA, length, lkey: Lkey(local.rkey.0) }, target }
    }

    pub fn post(&self, wr_id: u64) {
        let sges = [self.sge];
        let wr = SendWr { flags: SendFlags::SIGNALED, ..SendWr::new(wr_id, self.operation.clone(), &sges) };
        self.qps[0].post_send(wr).unwrap();
    }

    /// How many bytes have been placed at the receiver.
    pub fn bytes(&self) -> u64 {
        self.target.0.load(Relaxed)
    }
}
