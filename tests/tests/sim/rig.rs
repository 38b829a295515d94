//! A simulated host's verbs, shaped as the real device's are, so that the two can share scenarios.

use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::ops::{Deref, Range};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rxe_core::{
    Access, Completion, Counters, Destination, EventHandler, EventKind, Instant, Limits, Lkey, Mapping,
    Memory, Mtu, Operation, PdId, PortView, QpAttr, QpCapacity, QpChange, QpParts, QpType, Qpn, RecvWr,
    RemoteAddress, Result, Rkey, Route, SendWr, Sge, SrqAttr, Target, Xrcd,
};
use urxe_runtime::adapter::{Adapter, QpId, Settings};
use urxe_runtime::os::sync::Mutex;

use crate::memory::Bytes;
pub use crate::network::Net;
use crate::network::{Bottleneck, Faults, Flushed, Tap};
use crate::random::for_seeds;

pub const PD: PdId = PdId(1);
/// The address of every region's first byte.
pub const IOVA: u64 = 0x7000_0000_0000;

/// Runs a shared scenario on a faultless link, and then on faulty ones.
pub fn scenario(test: impl Fn(&Net)) {
    for_seeds(0..20, |seed| {
        let net = Net::seeded(seed, 2, seed % 4 == 3);
        let chance = if seed == 0 { 0.0 } else { 0.02 };
        net.set_faults(Faults { loss: chance, duplication: chance, reordering: chance, ..Faults::default() });
        net.set_bottleneck(Bottleneck::SLOW);
        test(&net);
    });
}

#[derive(Clone)]
pub struct Host(Rc<Node>);

pub struct Node {
    pub ip: IpAddr,
    pub adapter: Adapter,
    pub xrcd: Arc<Xrcd>,
    /// The host's first range of QP numbers and, below, how many ranges it has taken.
    pub qp_numbers: Range<u32>,
    ranges: Cell<u32>,
    /// The MADs that have come for QP 1.
    pub mads: RefCell<Vec<(Route, Vec<u8>)>>,
    pub flushed: Flushed,
    clock: Rc<Cell<Instant>>,
    events: Arc<Mutex<Vec<(u64, EventKind)>>>,
}

impl Deref for Host {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.0
    }
}

impl Host {
    pub fn new(
        ip: IpAddr,
        number: u8,
        settings: Settings,
        clock: &Rc<Cell<Instant>>,
        flushed: &Flushed,
    ) -> Self {
        let adapter = Adapter::new(settings, || Box::new(Tap::new(flushed)));
        let (first, (ranges, mads, events)) = (u32::from(number) << 14, Default::default());
        let (xrcd, qp_numbers) = (adapter.create_xrcd(), first..first + (1 << 14));
        let (clock, flushed) = (clock.clone(), flushed.clone());
        Self(Rc::new(Node { ip, adapter, xrcd, qp_numbers, ranges, mads, flushed, clock, events }))
    }

    pub fn counters(&self) -> Counters {
        self.adapter.counters()
    }

    /// Takes the asynchronous events so far, each with its object's tag.
    pub fn events(&self) -> Vec<(u64, EventKind)> {
        std::mem::take(&mut self.events.lock())
    }

    fn handler(&self, tag: u64) -> EventHandler {
        let events = self.events.clone();
        Box::new(move |kind| events.lock().push((tag, kind)))
    }

    pub fn cq(&self, entries: u32) -> Cq {
        self.cq_with(entries, || ())
    }

    pub fn cq_with(&self, entries: u32, on_wake_up: impl Fn() + Send + Sync + 'static) -> Cq {
        let wake_ups = Arc::new(AtomicU32::new(0));
        let counter = wake_ups.clone();
        let notify = Box::new(move || {
            counter.fetch_add(1, Relaxed);
            on_wake_up();
        });
        Cq { core: rxe_core::Cq::new(entries, self.adapter.limits(), notify).unwrap(), wake_ups }
    }

    pub fn srq(&self, max_wr: u32, tag: u64) -> Srq {
        self.srq_with(max_wr, None, tag)
    }

    /// Returns the SRQ and its number in the host's XRC domain.
    pub fn xrc_srq(&self, max_wr: u32, cq: &Cq) -> (Srq, u32) {
        let srq = self.srq_with(max_wr, Some(cq.core.clone()), 0);
        let number = self.xrcd.add(&srq);
        (srq, number)
    }

    fn srq_with(&self, max_wr: u32, cq: Option<Arc<rxe_core::Cq>>, tag: u64) -> Srq {
        let attr = SrqAttr { max_wr, max_sge: 4, limit: 0 };
        self.adapter.create_srq(PD, attr, cq, self.handler(tag)).unwrap()
    }

    pub fn qp(
        &self,
        kind: QpType,
        cqs: [&Cq; 2],
        srq: Option<&Srq>,
        capacity: QpCapacity,
        tag: u64,
    ) -> Result<Qp> {
        let [send_cq, recv_cq] = cqs.map(|cq| Some(cq.core.clone()));
        let (srq, xrcd, events) = (srq.cloned(), Some(self.xrcd.clone()), self.handler(tag));
        let parts = QpParts {
            kind,
            pd: PD,
            send_cq,
            recv_cq,
            srq,
            xrcd,
            capacity,
            signal_all: false,
            block_own_multicast: false,
            events,
        };
        let more_numbers = || {
            let offset = self.ranges.replace(self.ranges.get() + 1) << 19;
            Ok(self.qp_numbers.start + offset..self.qp_numbers.end + offset)
        };
        Ok(Qp { id: self.adapter.create_qp(parts, more_numbers)?, host: self.clone() })
    }

    /// Registers a new region of `len` zeros.
    pub fn region(&self, len: usize, access: Access) -> Region {
        self.region_of(vec![0; len], access)
    }

    pub fn region_of(&self, bytes: Vec<u8>, access: Access) -> Region {
        let bytes = Bytes::new(bytes);
        Region { key: self.register(PD, bytes.clone(), access), bytes, host: self.clone() }
    }

    fn register(&self, pd: PdId, memory: Arc<dyn Memory>, access: Access) -> Lkey {
        self.adapter.keys().register(pd, Mapping::new(memory, IOVA, access).unwrap())
    }

    /// Registers memory permanently, and returns its remote address.
    pub fn expose(&self, pd: PdId, memory: Arc<dyn Memory>, access: Access) -> RemoteAddress {
        RemoteAddress { addr: IOVA, rkey: Rkey(self.register(pd, memory, access).0) }
    }

    pub fn fast_region(&self) -> FastRegion {
        FastRegion(self.adapter.keys().allocate_region(PD))
    }

    pub fn target(&self, destination: IpAddr, qpn: Qpn, qkey: u32) -> Target {
        Target::Datagram(Destination::new(Route::new(self.ip, destination), qpn, qkey))
    }
}

pub type Srq = Arc<rxe_core::Srq>;

#[derive(Clone)]
pub struct Cq {
    pub core: Arc<rxe_core::Cq>,
    wake_ups: Arc<AtomicU32>,
}

impl Cq {
    pub fn poll_with(&self, most: usize, take: impl FnMut(Completion)) -> Result<usize> {
        Ok(self.core.poll(most, take))
    }

    pub fn resize(&self, entries: u32) -> Result<()> {
        self.core.resize(entries, &Limits::default())
    }

    /// Returns how many completion events the CQ has raised.
    pub fn wake_ups(&self) -> u32 {
        self.wake_ups.load(Relaxed)
    }
}

pub struct Qp {
    pub id: QpId,
    host: Host,
}

impl Qp {
    pub fn qpn(&self) -> Qpn {
        self.id.qpn()
    }

    pub fn modify(&self, change: &QpChange) -> Result<()> {
        let port = PortView { gids: &[self.host.ip; 2], mtu: Mtu::Mtu4096, subnet: None };
        self.host.adapter.modify_qp(self.id, change, port, self.host.clock.get())
    }

    pub fn query(&self) -> Result<QpAttr> {
        Ok(self.host.adapter.query_qp(self.id).unwrap())
    }

    pub fn post_send(&self, wr: SendWr<'_>) -> Result<()> {
        let mut posting = self.host.adapter.posting(self.id);
        posting.send(wr).map(|()| posting.ring_doorbell(self.host.clock.get()))
    }

    /// Posts, and sends at once unless the protocol would rather wait for more.
    pub fn post_or_gather(&self, wr: SendWr<'_>) -> Result<()> {
        let mut posting = self.host.adapter.posting(self.id);
        posting.send(wr)?;
        if !posting.may_wait() {
            posting.ring_doorbell(self.host.clock.get());
        }
        Ok(())
    }

    /// Posts, and leaves the sending to the device.
    pub fn gather(&self, wr: SendWr<'_>) -> Result<()> {
        self.host.adapter.posting(self.id).send(wr)
    }

    pub fn post_recv(&self, wr: RecvWr<'_>) -> Result<()> {
        self.host.adapter.posting(self.id).receive(wr)
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.host.adapter.destroy_qp(self.id, self.host.clock.get());
        }
    }
}

/// Registered memory, which panics if the device touches it once this has been dropped.
pub struct Region {
    pub key: Lkey,
    pub bytes: Arc<Bytes>,
    host: Host,
}

impl Region {
    pub fn sge(&self, offset: u64, length: u32) -> Sge {
        Sge { addr: IOVA + offset, length, lkey: self.key }
    }

    pub fn remote(&self, offset: u64) -> RemoteAddress {
        RemoteAddress { addr: IOVA + offset, rkey: Rkey(self.key.0) }
    }

    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        self.bytes.with(|bytes| bytes[offset..][..len].to_vec())
    }

    pub fn write(&self, offset: usize, from: &[u8]) {
        self.bytes.with(|bytes| bytes[offset..][..from.len()].copy_from_slice(from));
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.host.adapter.deregister(self.key);
        self.bytes.take_back();
    }
}

pub struct FastRegion(Rkey);

impl FastRegion {
    pub fn rkey(&self) -> Rkey {
        self.0
    }

    /// Advances to a new key, and returns the operation that registers the bytes of `region` under it.
    pub fn register(&mut self, region: &Region, access: Access) -> Operation {
        self.0 = self.0.next();
        Operation::Register(self.0, Arc::new(Mapping::new(region.bytes.clone(), IOVA, access).unwrap()))
    }
}
