//! Lets many processes on one host share RoCEv2's UDP port, with no daemon. The section on port sharing in
//! `docs/architecture.md` explains how.

mod demux;
mod events;
mod group;
mod names;
mod places;
pub(crate) mod range;
mod services;
mod steering;
pub(crate) mod tunnel;
mod watch;

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use events::{Event, Events};
use group::Groups;
pub(crate) use names::Listing;
use names::{Names, Socket};
use range::{RANGE_COUNT, Range, RangePorts};
pub(crate) use services::Service;
use services::Services;
use watch::Watches;

use crate::fork::descriptor::Private;
use crate::link::Survey;
use crate::netlink::Address;
use crate::socket::UdpSocket;
use crate::view::View;
use crate::wakeup::Wakeup;
use crate::{Error, Link, Notice, QP_RANGE, lock};

/// A new device finds its index in each `SO_REUSEPORT` group with probes. It waits this long for a round of them, and
/// sends up to `PROBE_ROUNDS` before it opens anyway.
const PROBE_WAIT: Duration = Duration::from_millis(1);
const PROBE_ROUNDS: usize = 8;

/// A claim on a CM service. It ends when this is dropped, the port closes or the process dies.
#[derive(Debug)]
pub struct ServiceClaim {
    member: Weak<Member>,
    service: Service,
}

impl Drop for ServiceClaim {
    fn drop(&mut self) {
        if let Some(member) = self.member.upgrade() {
            lock(&member.services).release(self.service);
            lock(&member.groups).remove_service(self.service);
        }
    }
}

/// This device's part in sharing the UDP port: its ranges, its claims on services, and the neighbours that it watches.
/// No two of its locks are held at once.
pub(crate) struct Member {
    groups: Mutex<Groups>,
    services: Mutex<Services>,
    watches: Mutex<Watches>,
    more_ranges: Mutex<Vec<Socket>>,
    names: Names,
    events: Arc<Events>,
    wakeup: Arc<Wakeup>,
    pub ports: RangePorts,
    pub first_range: u16,
    owned: [AtomicBool; RANGE_COUNT],
    /// The user that opened the device. The process may have become another since.
    user: u32,
    has_warned_of_outsider: AtomicBool,
}

/// Lists the names that devices hold on `udp_port`.
pub(crate) fn neighbours(udp_port: u16) -> Listing {
    Names { udp_port }.list()
}

impl Member {
    /// Claims a first range, and returns its socket on each of the survey's addresses.
    pub fn join(
        udp_port: u16,
        survey: &Survey,
        wakeup: Arc<Wakeup>,
    ) -> Result<(Arc<Member>, Vec<io::Result<UdpSocket>>), Error> {
        let names = Names { udp_port };
        let (Range { number, name }, sockets) = range::claim(names, &survey.link, &survey.addresses)?;
        let join = || {
            let events = Arc::new(Events::new()?);
            io::Result::Ok(Member {
                groups: Groups::new(names, events.clone(), number)?.into(),
                services: Services::new(names, events.clone()).into(),
                watches: Watches::new(names, events.clone(), name)?.into(),
                more_ranges: Mutex::default(),
                names,
                events,
                wakeup,
                ports: RangePorts::new(udp_port),
                first_range: number,
                owned: std::array::from_fn(|range| (range == usize::from(number)).into()),
                user: rustix::process::geteuid().as_raw(),
                has_warned_of_outsider: false.into(),
            })
        };
        Ok((Arc::new(join().map_err(Error::during("watch for the host's other devices"))?), sockets))
    }

    /// Claims one more range, and returns its socket on each of `addresses`.
    pub fn claim_range(&self, link: &Link, addresses: &[Address]) -> Result<(u16, Vec<UdpSocket>), Error> {
        let (Range { number, name }, sockets) = range::claim(self.names, link, addresses)?;
        let sockets =
            sockets.into_iter().collect::<Result<_, _>>().map_err(Error::during("bind a UDP socket"))?;
        self.owned[usize::from(number)].store(true, Relaxed);
        lock(&self.more_ranges).push(name);
        lock(&self.groups).add_range(number);
        Ok((number, sockets))
    }

    /// Claims `service`, unless a neighbour's claim overlaps with it on one of this device's `addresses`.
    pub fn claim_service(
        self: &Arc<Self>,
        service: Service,
        addresses: &[Address],
    ) -> Result<ServiceClaim, Error> {
        lock(&self.services).claim(service, addresses)?;
        lock(&self.groups).add_service(service);
        Ok(ServiceClaim { member: Arc::downgrade(self), service })
    }

    /// Asks for a [`Notice::NeighbourGone`] once `range` has no owner.
    pub fn watch(&self, range: u16) {
        if !self.owns(range) {
            let has_owner = lock(&self.watches).watch(range);
            self.report(range, has_owner.map(|has_owner| !has_owner));
        }
    }

    /// The id of the other process that owns `range`, if it is in this PID namespace.
    pub fn owner_of(&self, range: u16) -> Option<i32> {
        let name = (!self.owns(range)).then(|| range::name_of(range))?;
        let connection = self.names.connect(&name).ok()??;
        Some(crate::peer_credentials(&*connection).ok()?.pid).filter(|&pid| pid != 0)
    }

    fn report(&self, range: u16, has_gone: io::Result<bool>) {
        match has_gone {
            Ok(true) => self.wakeup.post(Notice::NeighbourGone { qp_range: u32::from(range) * QP_RANGE }),
            Ok(false) => {}
            Err(error) => tracing::info!(%error, "the death of a peer on this host will go unnoticed"),
        }
    }

    /// Sets the sockets to which the kernel is to steer this device's packets: one in each address's `SO_REUSEPORT`
    /// group.
    pub fn set_steered<'a>(&self, sockets: impl Iterator<Item = &'a Arc<UdpSocket>>) {
        lock(&self.groups).set_sockets(sockets);
    }

    /// Returns once the kernel steers this device's packets to it. The device has no QP yet, so none can be lost
    /// meanwhile. `receive` waits for datagrams for up to the given time, and takes in all that have come.
    pub fn await_steering(&self, neighbours: &Listing, mut receive: impl FnMut(Duration)) {
        if lock(&self.groups).is_empty() {
            return;
        }
        for _ in 0..PROBE_ROUNDS {
            lock(&self.groups).act_on(neighbours);
            receive(PROBE_WAIT);
            if lock(&self.groups).knows_its_places() {
                break;
            }
        }
        lock(&self.groups).review();
    }

    /// Returns a descriptor that is readable when [`serve`](Member::serve) has work.
    pub fn raw(&self) -> RawFd {
        self.events.raw()
    }

    pub fn serve(&self, view: &View) {
        let mut requests = Vec::new();
        for event in self.events.take() {
            match event {
                // A watcher that gets no answer still sees its connection hang up when this device goes.
                Event::Watchers => drop(lock(&self.watches).answer_watchers()),
                Event::Watched(range) => {
                    let has_gone = lock(&self.watches).has_gone(range);
                    self.report(range, has_gone);
                }
                Event::Service(id) => {
                    if let Err(error) = lock(&self.services).accept(id, &mut requests) {
                        tracing::warn!("{}", Error::during("take a connection request")(error));
                    }
                }
                Event::Request => lock(&self.services).read(&mut requests),
                Event::Group => lock(&self.groups).on_neighbour(),
                Event::GroupTimer => lock(&self.groups).on_timer(),
            }
        }
        requests.iter().for_each(|request| self.take_request(view, request));
    }

    #[inline]
    fn owns(&self, range: u16) -> bool {
        self.owned[usize::from(range)].load(Relaxed)
    }
}

/// Returns a table of sockets from `/proc`, or an empty string if that cannot be read.
fn read_table(name: &str) -> String {
    let mut bytes = Vec::with_capacity(64 << 10);
    let file = Private::open(|| File::open(format!("/proc/thread-self/net/{name}")));
    if let Err(error) = file.and_then(|mut file| file.read_to_end(&mut bytes)) {
        tracing::debug!(%error, "cannot list the {name} sockets");
    }
    String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned())
}
