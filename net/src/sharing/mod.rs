//! Many processes on one address and port, with no daemon. `docs/port-sharing.md` tells how.

mod claims;
mod forwarded;
mod group;
mod mesh;
mod message;
mod probe;
mod profile;
mod steering;

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use claims::{Bytes, RANGE_COUNT};
use forwarded::Forwarded;
use group::Group;
pub(crate) use profile::Service;
use steering::Addressee;

use crate::alarm::Alarm;
use crate::socket::UdpSocket;
use crate::{Datagrams, Error, Link, QP_RANGE, Receiver, Sink, lock, sys};

/// How long a newcomer waits for its neighbours to introduce themselves. A stopped one never does.
const INTRODUCTION_WAIT: Duration = Duration::from_millis(100);
const SETTLING_ROUNDS: usize = 8;

/// A claim on a CM service. It ends when this is dropped, the port closes or the process dies.
#[derive(Debug)]
pub struct ServiceClaim {
    group: Weak<Mutex<Group>>,
    service: Service,
    bytes: Bytes,
}

impl Drop for ServiceClaim {
    fn drop(&mut self) {
        if let Some(group) = self.group.upgrade() {
            lock(&group).release_service(self.service, &self.bytes);
        }
    }
}

/// The ports that share a UDP port number, as one of them sees them.
pub(crate) struct Members {
    group: Arc<Mutex<Group>>,
    fd: RawFd,
    first_range: u16,
    /// Lets this member's own packets pass without the lock.
    owned: [AtomicBool; RANGE_COUNT],
    forwarded: Arc<Forwarded>,
}

impl Members {
    /// Claims a first range and meets the neighbours. Comes before any UDP socket is bound, so that
    /// this member knows whose packets it may get.
    pub fn join(udp_port: u16, loopback_only: bool, alarm: Arc<Alarm>) -> Result<Members, Error> {
        let forwarded = Arc::<Forwarded>::default();
        let mut group = Group::join(udp_port, loopback_only, forwarded.clone(), alarm)?;
        let (fd, first_range, start) = (group.raw(), group.first_range(), Instant::now());
        while let Some(left) =
            INTRODUCTION_WAIT.checked_sub(start.elapsed()).filter(|_| !group.is_everyone_introduced())
        {
            sys::poll(&mut [sys::readable(fd)], Some(left));
            group.serve();
        }
        let owned = std::array::from_fn(|range| (range == usize::from(first_range)).into());
        Ok(Members { group: Arc::new(Mutex::new(group)), fd, first_range, owned, forwarded })
    }

    /// Readable when [`serve`](Members::serve) has work.
    pub fn raw(&self) -> RawFd {
        self.fd
    }

    pub fn serve(&self) {
        lock(&self.group).serve();
    }

    pub fn first_range(&self) -> u32 {
        u32::from(self.first_range) * QP_RANGE
    }

    pub fn claim_range(&self) -> Result<u32, Error> {
        let range =
            lock(&self.group).claim_range(|range| self.owned[usize::from(range)].store(true, Relaxed))?;
        Ok(u32::from(range) * QP_RANGE)
    }

    /// With a `link`, the claim reaches no further than that link.
    pub fn claim_service(&self, service: Service, link: Option<&Link>) -> Result<ServiceClaim, Error> {
        let bytes = lock(&self.group).claim_service(service, link)?;
        Ok(ServiceClaim { group: Arc::downgrade(&self.group), service, bytes })
    }

    /// Makes these the member's sockets, and starts to probe the new ones.
    pub fn set_sockets(&self, sockets: &[Arc<UdpSocket>]) {
        lock(&self.group).set_sockets(sockets);
    }

    /// Receives until the first probes are back, and keeps other datagrams for later.
    pub fn settle(&self, receiver: &mut Receiver) {
        let mut early = Vec::new();
        let mut keep = |datagrams: Datagrams<'_>| early.push(message::Message::Forward(datagrams).to_vec());
        for _ in 0..SETTLING_ROUNDS {
            receiver.wait(Duration::from_millis(5), &mut keep);
            if lock(&self.group).is_settled() {
                break;
            }
        }
        lock(&self.group).start_repairs();
        early.into_iter().for_each(|message| self.forwarded.push_encoded(message));
    }

    pub fn set_relayed(&self, group: IpAddr, joined: bool) {
        let relayed = &mut lock(&self.group).relayed;
        if joined {
            relayed.insert(group)
        } else {
            relayed.remove(&group)
        };
    }

    pub fn relay(&self, datagrams: Datagrams<'_>) {
        lock(&self.group).relay(datagrams);
    }

    #[inline]
    pub fn has_forwarded(&self) -> bool {
        !self.forwarded.is_empty()
    }

    #[inline]
    pub fn deliver_forwarded(&self, sink: &mut impl Sink) -> usize {
        if self.has_forwarded() { self.forwarded.deliver(sink) } else { 0 }
    }

    /// Gives `sink` this member's share of what `socket` received, and forwards the rest. Returns
    /// the number of deliveries.
    #[inline]
    pub fn sort(&self, socket: &UdpSocket, datagrams: Datagrams<'_>, sink: &mut impl Sink) -> usize {
        if datagrams.segments().all(|segment| self.owns(Addressee::of(segment)))
            || datagrams.destination.is_multicast()
        {
            sink.receive(datagrams);
            return 1;
        }
        self.sort_runs(socket, datagrams, sink)
    }

    #[inline]
    fn owns(&self, addressee: Addressee) -> bool {
        matches!(addressee, Addressee::Range(range) if self.owned[usize::from(range)].load(Relaxed))
    }

    /// A batch is steered by its first datagram, so it may hold runs for several members.
    #[cold]
    fn sort_runs(&self, socket: &UdpSocket, mut rest: Datagrams<'_>, sink: &mut impl Sink) -> usize {
        let mut delivered = 0;
        while let Some(addressee) = rest.segments().next().map(Addressee::of) {
            let same = rest.segments().take_while(|segment| Addressee::of(segment) == addressee);
            let (bytes, later) = rest.bytes.split_at(same.map(<[u8]>::len).sum());
            let run = Datagrams { bytes, ..rest };
            rest.bytes = later;
            if addressee == Addressee::Prober {
                let mut group = lock(&self.group);
                run.segments().for_each(|probe| group.on_probe(socket.local, probe));
            } else if addressee == Addressee::Anyone
                || self.owns(addressee)
                || lock(&self.group).forward(addressee, socket.local, run)
            {
                sink.receive(run);
                delivered += 1;
            }
        }
        delivered
    }
}

/// Unlike a generator's state, the process id and the clock are not copied by `fork`.
fn random() -> u64 {
    RandomState::new().hash_one((std::process::id(), Instant::now()))
}
