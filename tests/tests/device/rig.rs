//! Real devices, in the shape that the shared fixture expects.

use std::net::IpAddr;
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};
use std::{iter, thread};

use urxe::verbs::{
    self, Access, AddressVector, Buffer, Context, EventKind, MemoryRegion, Operation, Pd, QpCapacity, QpInit,
    QpType, Qpn, RemoteAddress, Rkey, Sge, SrqAttr, Target,
};
pub use urxe::verbs::{Cq, Qp, Srq};
use urxe::{Config, Result};

use crate::isolation::isolated;
use crate::shared::fixture::{End, Status, drain};

/// How long anything may take before it counts as hung.
const HANG_TIMEOUT: Duration = Duration::from_secs(100);

pub fn scenario(test: impl Fn(&Net)) {
    isolated(|| test(&Net::new()));
}

/// Devices that share an address and a port, as separate processes would.
#[derive(Clone)]
pub struct Net(Arc<[Host]>);

impl Net {
    pub fn new() -> Self {
        Self::of(2)
    }

    pub fn of(devices: usize) -> Self {
        Self((0..devices).map(|_| Host::open()).collect())
    }

    pub fn host(&self, index: usize) -> &Host {
        &self.0[index]
    }

    pub fn is_faulty(&self) -> bool {
        false
    }

    /// Lets `time` pass without calling a verb. No outcome may depend on what happens meanwhile.
    pub fn run(&self, time: Duration) {
        let start = Instant::now();
        self.until(|| start.elapsed() >= time);
    }

    #[track_caller]
    pub fn until(&self, mut condition: impl FnMut() -> bool) {
        let start = Instant::now();
        while !condition() {
            assert!(start.elapsed() < HANG_TIMEOUT, "it hangs");
            std::hint::spin_loop();
        }
    }
}

#[derive(Clone)]
pub struct Host {
    pub ip: IpAddr,
    pub context: Context,
    pub pd: Pd,
}

impl Host {
    fn open() -> Self {
        let context = Context::open(&Config::from_env().unwrap()).unwrap();
        rustix::io::ioctl_fionbio(&context, true).unwrap();
        Self { ip: context.port().unwrap().gids[1], pd: context.create_pd().unwrap(), context }
    }

    /// Takes the asynchronous events so far, each with its object's tag.
    pub fn events(&self) -> Vec<(u64, EventKind)> {
        let events = iter::from_fn(|| self.context.next_event().ok());
        events.map(|event| (event.tag.unwrap_or_default(), event.kind)).collect()
    }

    pub fn cq(&self, entries: u32) -> Cq {
        self.context.create_cq(entries, None, 0).unwrap()
    }

    pub fn srq(&self, max_wr: u32, tag: u64) -> Srq {
        self.pd.create_srq(SrqAttr { max_wr, max_sge: 4, limit: 0 }, tag).unwrap()
    }

    pub fn qp(
        &self,
        kind: QpType,
        cqs: [&Cq; 2],
        srq: Option<&Srq>,
        capacity: QpCapacity,
        tag: u64,
    ) -> Result<Qp> {
        let mut init = QpInit::new(kind, cqs[0], capacity);
        (init.recv_cq, init.srq, init.tag) = (cqs[1].clone(), srq.cloned(), tag);
        self.pd.create_qp(&init)
    }

    /// Registers a new buffer of `len` zeros.
    pub fn region(&self, len: usize, access: Access) -> Region {
        let buffer = Buffer::new(len).unwrap();
        Region { key: self.pd.register(&buffer, access).unwrap(), buffer }
    }

    pub fn fast_region(&self) -> FastRegion {
        FastRegion(self.pd.create_fast_region().unwrap())
    }

    pub fn target(&self, destination: IpAddr, qpn: Qpn, qkey: u32) -> Target {
        self.pd.create_address_handle(&AddressVector::new(destination, 1)).unwrap().target(qpn, qkey)
    }
}

pub struct Region {
    pub key: MemoryRegion,
    pub buffer: Buffer,
}

impl Region {
    pub fn sge(&self, offset: u64, length: u32) -> Sge {
        self.key.sge(offset, length)
    }

    pub fn remote(&self, offset: u64) -> RemoteAddress {
        self.key.remote(offset)
    }

    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.buffer.read(offset, &mut bytes).unwrap();
        bytes
    }

    pub fn write(&self, offset: usize, from: &[u8]) {
        self.buffer.write(offset, from).unwrap();
    }
}

pub struct FastRegion(verbs::FastRegion);

impl FastRegion {
    pub fn rkey(&self) -> Rkey {
        self.0.rkey()
    }

    pub fn register(&mut self, region: &Region, access: Access) -> Operation {
        self.0.register(&region.buffer, access).unwrap()
    }
}

impl End {
    /// Polls this end's idle send CQ, which makes the calling thread do the device's work.
    pub fn serve(&self) {
        assert_eq!(drain(&self.send_cq), []);
    }

    /// Like [`Self::perform`], but polls for `peer` too, so that no other thread is waited for. Much quicker
    /// on a busy machine.
    pub fn perform_with(&self, peer: &Self, operation: Operation, len: u32) -> Status {
        self.post(0, operation, len);
        let mut done = Vec::new();
        self.net.until(|| {
            peer.serve();
            done = drain(&self.send_cq);
            !done.is_empty()
        });
        done[0].1
    }
}

/// Runs `work` on several threads that start together, and returns their results.
pub fn together<R: Send>(threads: u64, work: impl Fn(u64) -> R + Sync) -> Vec<R> {
    let start = Barrier::new(threads as usize);
    let run = |number| {
        start.wait();
        work(number)
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..threads).map(|number| scope.spawn(move || run(number))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
