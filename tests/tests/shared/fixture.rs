//! A connected pair in one line, so that a test reads as a short story.

use std::net::IpAddr;

pub use rxe_core::Status::*;
pub use rxe_core::{
    Access, Completion, EventKind, Extra, Mtu, Operation, Psn, QpChange, QpState, QpType, RecvWr, SendFlags,
    SendWr, Status,
};
use rxe_core::{AddressVector, QpCapacity, Qpn, Result, Target};

pub use crate::rig::{Cq, Host, Net, Qp, Region, Srq};

pub const QKEY: u32 = 0x1234;
pub const ALL_RIGHTS: Access = Access::all().difference(Access::ZERO_BASED).difference(Access::ON_DEMAND);

/// The settings that both ends of a connection share.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub kind: QpType,
    pub depth: u32,
    pub cq_entries: u32,
    pub memory: usize,
    pub access: Access,
    pub mtu: Mtu,
    pub psn: u32,
    pub timeout: u8,
    pub retry_count: u8,
    pub rnr_retry: u8,
    pub min_rnr_timer: u8,
    pub rd_atomic: u8,
}

/// The usual setup. Its PSNs wrap after the second packet.
pub const RC: Setup = Setup {
    kind: QpType::Rc,
    depth: 16,
    cq_entries: 64,
    memory: 1 << 16,
    access: ALL_RIGHTS,
    mtu: Mtu::Mtu1024,
    psn: 0xff_fffe,
    timeout: 18,
    retry_count: 7,
    rnr_retry: 7,
    min_rnr_timer: 12,
    rd_atomic: 4,
};
pub const UC: Setup = Setup { kind: QpType::Uc, ..RC };
pub const UD: Setup = Setup { kind: QpType::Ud, ..RC };

impl Setup {
    pub fn capacity(&self) -> QpCapacity {
        let (max_send_wr, max_recv_wr) = (self.depth, self.depth);
        QpCapacity { max_send_wr, max_recv_wr, max_send_sge: 4, max_recv_sge: 4, max_inline_data: 300 }
    }

    /// The changes that take a QP to INIT, RTR and RTS.
    pub fn steps(&self, peer: IpAddr, qpn: Qpn) -> [QpChange; 3] {
        let psn = Psn::new(self.psn);
        let init = QpChange::to(QpState::Init).pkey_index(0).port(1);
        let (rtr, rts) = (QpChange::to(QpState::Rtr), QpChange::to(QpState::Rts).sq_psn(psn));
        let connected = rtr.address(AddressVector::new(peer, 1)).dest_qpn(qpn).path_mtu(self.mtu).rq_psn(psn);
        match self.kind {
            QpType::Ud => [init.qkey(QKEY), rtr, rts],
            QpType::Uc => [init.access(self.access), connected, rts],
            _ => [
                init.access(self.access),
                connected.max_dest_rd_atomic(self.rd_atomic).min_rnr_timer(self.min_rnr_timer),
                rts.timeout(self.timeout)
                    .retry_count(self.retry_count)
                    .rnr_retry(self.rnr_retry)
                    .max_rd_atomic(self.rd_atomic),
            ],
        }
    }
}

/// A QP with its CQs and a region. Requests use the region from offset 0.
pub struct End {
    pub qp: Qp,
    pub send_cq: Cq,
    pub recv_cq: Cq,
    pub memory: Region,
    pub target: Target,
    pub setup: Setup,
    pub host: Host,
    pub net: Net,
}

/// Two connected ends on a new network.
pub fn pair(setup: Setup) -> (Net, End, End) {
    let net = Net::new();
    let (a, b) = pair_on(&net, setup);
    (net, a, b)
}

pub fn pair_on(net: &Net, setup: Setup) -> (End, End) {
    join(End::new(net, 0, setup), End::new(net, 1, setup))
}

pub fn join(mut a: End, mut b: End) -> (End, End) {
    a.connect(b.host.ip, b.qp.qpn());
    b.connect(a.host.ip, a.qp.qpn());
    (a, b)
}

impl End {
    /// Makes an end in the reset state, with two CQs of its own.
    pub fn new(net: &Net, host: usize, setup: Setup) -> Self {
        let cq = || net.host(host).cq(setup.cq_entries);
        Self::with(net, host, setup, [&cq(), &cq()], None)
    }

    pub fn with(net: &Net, host: usize, setup: Setup, cqs: [&Cq; 2], srq: Option<&Srq>) -> Self {
        let (net, host) = (net.clone(), net.host(host).clone());
        let qp = host.qp(setup.kind, cqs, srq, setup.capacity(), 0).unwrap();
        let (memory, [send_cq, recv_cq]) = (host.region(setup.memory, ALL_RIGHTS), cqs.map(Cq::clone));
        Self { qp, send_cq, recv_cq, memory, target: Target::Peer, setup, host, net }
    }

    pub fn connect(&mut self, peer: IpAddr, qpn: Qpn) {
        self.setup.steps(peer, qpn).iter().for_each(|step| self.qp.modify(step).unwrap());
        if self.setup.kind == QpType::Ud {
            self.target = self.host.target(peer, qpn, QKEY);
        }
    }

    pub fn state(&self) -> QpState {
        self.qp.query().unwrap().state
    }

    #[track_caller]
    pub fn move_to(&self, state: QpState) {
        self.qp.modify(&QpChange::to(state)).unwrap();
    }

    /// Takes the asynchronous events of this end's host, and returns their kinds.
    pub fn events(&self) -> Vec<EventKind> {
        self.host.events().into_iter().map(|(_, kind)| kind).collect()
    }

    pub fn try_post(&self, wr_id: u64, operation: Operation, len: u32, flags: SendFlags) -> Result<()> {
        let sges = [self.memory.sge(0, len)];
        self.qp.post_send(SendWr { flags, target: self.target, ..SendWr::new(wr_id, operation, &sges) })
    }

    #[track_caller]
    pub fn post(&self, wr_id: u64, operation: Operation, len: u32) {
        self.try_post(wr_id, operation, len, SendFlags::SIGNALED).unwrap();
    }

    /// Posts one request and waits for its status.
    #[track_caller]
    pub fn perform(&self, operation: Operation, len: u32) -> Status {
        self.post(0, operation, len);
        self.sent(1)[0].1
    }

    pub fn try_send(&self, wr_id: u64, len: u32) -> Result<()> {
        self.try_post(wr_id, SEND, len, SendFlags::SIGNALED)
    }

    #[track_caller]
    pub fn send(&self, wr_id: u64, len: u32) {
        self.post(wr_id, SEND, len);
    }

    /// The operation by which a peer writes to this end's memory.
    pub fn write_at(&self, offset: u64) -> Operation {
        Operation::Write(self.memory.remote(offset), None)
    }

    /// The operation by which a peer reads this end's memory.
    pub fn read_at(&self, offset: u64) -> Operation {
        Operation::Read(self.memory.remote(offset))
    }

    pub fn try_receive(&self, wr_id: u64) -> Result<()> {
        self.qp.post_recv(RecvWr { wr_id, sges: &[self.memory.sge(0, self.setup.memory as u32)] })
    }

    #[track_caller]
    pub fn receive(&self, wr_id: u64) {
        self.try_receive(wr_id).unwrap();
    }

    /// Waits for the next `count` completions on `cq`.
    #[track_caller]
    pub fn wait(&self, cq: &Cq, count: usize) -> Vec<Completion> {
        let mut completions = Vec::new();
        self.net.until(|| {
            completions.extend(poll(cq, count - completions.len()));
            completions.len() == count
        });
        completions
    }

    #[track_caller]
    pub fn sent(&self, count: usize) -> Vec<(u64, Status)> {
        outcomes(&self.wait(&self.send_cq, count))
    }

    #[track_caller]
    pub fn received(&self, count: usize) -> Vec<(u64, Status)> {
        outcomes(&self.wait(&self.recv_cq, count))
    }
}

pub const SEND: Operation = Operation::Send(Extra::None);

pub fn poll(cq: &Cq, most: usize) -> Vec<Completion> {
    let mut completions = Vec::new();
    cq.poll_with(most, |completion| completions.push(completion)).unwrap();
    completions
}

/// Polls until the CQ is empty, without waiting.
pub fn drain(cq: &Cq) -> Vec<(u64, Status)> {
    outcomes(&poll(cq, usize::MAX))
}

pub fn outcomes(completions: &[Completion]) -> Vec<(u64, Status)> {
    completions.iter().map(|completion| (completion.wr_id, completion.status)).collect()
}

/// Returns the expected outcomes for requests that all end with `status`.
pub fn all(wr_ids: std::ops::Range<u64>, status: Status) -> Vec<(u64, Status)> {
    wr_ids.map(|wr_id| (wr_id, status)).collect()
}

#[track_caller]
pub fn errno<T>(result: Result<T>) -> i32 {
    result.err().expect("it is refused").errno()
}

pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
