//! The sockets of one device, kept in step with its link.

mod claims;
mod following;

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use claims::Claims;
pub use claims::ServiceClaim;
use following::Retry;
use rustix::event::epoll;

use crate::endpoint::{self, Endpoint};
use crate::gids::Layout;
use crate::link::Survey;
use crate::netlink::{Address, Monitor};
use crate::off_link::OffLinkCheck;
use crate::sharing::range::{is_ownable, range_of};
use crate::sharing::{self, Listing, Member, tunnel};
use crate::socket::{Role, UdpSocket};
use crate::source_port::SourcePorts;
use crate::timer_fd::TimerFd;
use crate::view::View;
use crate::wakeup::Wakeup;
use crate::{Config, Error, Link, Private, QP_RANGE, lock};

struct Group {
    joins: usize,
    socket: Arc<UdpSocket>,
}

struct State {
    view: Arc<View>,
    endpoints: Vec<Endpoint>,
    ranges: Vec<u16>,
    groups: HashMap<IpAddr, Group>,
    claims: Claims,
    layout: Layout,
    /// Set while some socket or claim has yet to catch up with a change of the link.
    retry: Option<Retry>,
    is_unplugged: bool,
}

/// The UDP sockets of one device, and its share of the host's QP numbers and RDMA ports.
pub struct Port {
    pub(crate) config: Config,
    receive_buffer: usize,
    gso: AtomicBool,
    version: AtomicU64,
    pub(crate) member: Arc<Member>,
    /// Locked before the locks of `member`.
    state: Mutex<State>,
    off_link: Mutex<OffLinkCheck>,
    /// Whether [`Self::run_timers`] may have anything to do.
    has_timers: AtomicBool,
    pub(crate) source_ports: SourcePorts,
    pub(crate) wakeup: Arc<Wakeup>,
    pub(crate) monitor: Monitor,
    pub(crate) timer: TimerFd,
    /// Watches every socket, so that polling costs nothing for an idle one. The receiver keeps the set up to date.
    epoll: Private<OwnedFd>,
}

impl Port {
    /// Binds the sockets for [`Self::open`]. Also returns the names that neighbours held before this device came.
    pub(crate) fn bind(config: &Config) -> Result<(Arc<Port>, Listing), Error> {
        if config.udp_port == 0 {
            return Err(Error::PortForbidden { port: 0 });
        }
        // Opened first, so that no change after the survey is missed.
        let monitor = Monitor::open().map_err(Error::during("watch the network interfaces"))?;
        let mut survey = Survey::first(config)?;
        let wakeup = Arc::new(Wakeup::new().map_err(Error::during("make an eventfd"))?);
        let neighbours = sharing::neighbours(config.udp_port);
        let (member, sockets) = Member::join(config.udp_port, &survey, wakeup.clone())?;
        let (mut endpoints, mut sockets) = (Vec::new(), sockets.into_iter());
        let first_range = |_| sockets.next().into_iter().collect();
        let failures =
            endpoint::bind(&mut survey, &mut endpoints, (config.udp_port, endpoint::PORT_WAIT), first_range);
        if let Some(failure) = failures.into_iter().find(|failure| !failure.is_minor) {
            return Err(failure.error);
        }
        match survey.take_error() {
            Some(error) if config.may_start_down => {
                tracing::warn!("{error}; until then its device is of no use")
            }
            Some(error) => return Err(error),
            None => {}
        }
        let mut layout = config.gid_indexes.load();
        survey.lay_out(&mut layout);
        config.gid_indexes.store(&layout);
        let Survey { link, host, .. } = survey;
        let sockets: Vec<_> = endpoints.iter().flat_map(Endpoint::sockets).cloned().collect();
        member.set_steered(endpoints.iter().filter_map(Endpoint::steered));
        let sample = sockets.first().cloned().map_or_else(|| sample_socket(&link), Ok)?;
        let port = Arc::new(Port {
            config: config.clone(),
            receive_buffer: sample.receive_buffer().map_err(Error::during("read SO_RCVBUF"))?,
            gso: (!config.no_gso && sample.has_gso()).into(),
            version: 0.into(),
            state: Mutex::new(State {
                view: Arc::new(View::new(0, link.into(), host.into(), sockets)),
                endpoints,
                ranges: vec![member.first_range],
                groups: HashMap::new(),
                claims: Claims::default(),
                layout,
                retry: None,
                is_unplugged: false,
            }),
            off_link: Mutex::default(),
            has_timers: false.into(),
            member,
            source_ports: SourcePorts::new(),
            wakeup,
            monitor,
            timer: TimerFd::new().map_err(Error::during("make a timerfd"))?,
            epoll: Private::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))
                .map_err(Error::during("make an epoll instance"))?,
        });
        Ok((port, neighbours))
    }

    /// A descriptor that is readable while a datagram waits in any socket.
    pub fn readiness(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    pub fn link(&self) -> Arc<Link> {
        self.view().link.clone()
    }

    pub fn udp_port(&self) -> u16 {
        self.config.udp_port
    }

    /// The UDP ports that packets for this host's devices go to, when they come from this host.
    pub fn local_ports(&self) -> RangeInclusive<u16> {
        self.member.ports.of(0)..=self.member.ports.of(range_of(u32::MAX))
    }

    /// `SO_RCVBUF` as the kernel reports it, which counts its own overhead too.
    pub fn receive_buffer(&self) -> usize {
        self.receive_buffer
    }

    /// Whether datagrams are sent in batches.
    #[inline]
    pub fn has_gso(&self) -> bool {
        self.gso.load(Relaxed)
    }

    /// The first QP number of the range that `open` claimed.
    pub fn first_qp_range(&self) -> u32 {
        u32::from(self.member.first_range) * QP_RANGE
    }

    /// Claims [`QP_RANGE`] more QP numbers, and returns the first.
    pub fn claim_qp_range(&self) -> Result<u32, Error> {
        let mut state = lock(&self.state);
        let (range, sockets) = self.member.claim_range(&state.view.link, &state.addresses())?;
        state.ranges.push(range);
        state
            .endpoints
            .iter_mut()
            .zip(sockets)
            .for_each(|(endpoint, socket)| endpoint.ranges.push(socket.into()));
        self.publish_sockets(&mut state);
        Ok(u32::from(range) * QP_RANGE)
    }

    /// If `address` is this host's, asks for a [`NeighbourGone`](crate::Notice::NeighbourGone) notice when the device
    /// whose range starts at `qp_range` closes or dies.
    pub fn watch_neighbour(&self, address: IpAddr, qp_range: u32) {
        if self.is_local(address) && is_ownable(range_of(qp_range)) {
            self.member.watch(range_of(qp_range));
        }
    }

    /// Whether `address` leads to this host.
    pub fn is_local(&self, address: IpAddr) -> bool {
        self.view().is_local(address)
    }

    /// Starts to check that `peer` is on the link, and logs one warning if it is behind a router. For a path whose
    /// source or destination is link-local.
    pub fn expect_on_link(&self, peer: Ipv6Addr) {
        if lock(&self.off_link).add(peer, Instant::now()) {
            self.has_timers.store(true, Release);
            self.wake();
        }
    }

    /// Does the work that waits for a time, and returns how soon to call again. The waiter's thread calls it after
    /// each sleep.
    #[inline]
    pub fn run_timers(&self) -> Option<Duration> {
        if self.has_timers.load(Acquire) { self.run_due_timers() } else { None }
    }

    #[cold]
    fn run_due_timers(&self) -> Option<Duration> {
        // Cleared first, so that a timer which another thread adds meanwhile sets it again.
        self.has_timers.store(false, Release);
        let (now, link) = (Instant::now(), self.link());
        let deadlines = [self.follow_link_if_due(now), lock(&self.off_link).run(now, &link)];
        let next = deadlines.into_iter().flatten().min()?;
        self.has_timers.store(true, Release);
        Some(next.saturating_duration_since(now))
    }

    /// Starts to receive the datagrams of a multicast group. Joins are counted.
    pub fn join(&self, group: IpAddr) -> Result<(), Error> {
        if !group.is_multicast() {
            return Err(Error::NotMulticast(group));
        }
        let mut state = lock(&self.state);
        if let Some(joined) = state.groups.get_mut(&group) {
            joined.joins += 1;
            return Ok(());
        }
        let socket = self.group_socket(&state.view, group)?;
        state.groups.insert(group, Group { joins: 1, socket });
        self.publish_sockets(&mut state);
        Ok(())
    }

    fn group_socket(&self, view: &View, group: IpAddr) -> Result<Arc<UdpSocket>, Error> {
        let link = &view.link;
        let socket = if link.ifindex == 0 {
            // The kernel would choose an interface by itself.
            Err(io::Error::from_raw_os_error(libc::ENODEV))
        } else if view.needs_tunnel(group) {
            UdpSocket::multicast(link, tunnel::outer_group_of(group), self.tunnel_port(), Role::Tunnel(group))
        } else {
            UdpSocket::multicast(link, group, self.udp_port(), Role::Multicast)
        };
        socket.map(Arc::new).map_err(Error::during("join the multicast group"))
    }

    pub fn leave(&self, group: IpAddr) {
        let mut state = lock(&self.state);
        let Some(joined) = state.groups.get_mut(&group) else { return };
        joined.joins -= 1;
        if joined.joins == 0 {
            // Idle senders may keep the socket open for a long time.
            joined.socket.leave();
            state.groups.remove(&group);
            self.publish_sockets(&mut state);
        }
    }

    /// The UDP port for tunnelled IPv6 multicast. It is range 0's, which no device can own.
    pub(crate) fn tunnel_port(&self) -> u16 {
        self.member.ports.of(0)
    }

    /// Ends the waiter's current or next sleep.
    #[inline]
    pub fn wake(&self) {
        self.wakeup.wake();
    }

    /// Wakes the waiter after `delay`. This replaces the delay of any earlier call.
    pub fn wake_after(&self, delay: Duration) {
        self.timer.set(Some(delay));
    }

    pub(crate) fn view(&self) -> Arc<View> {
        lock(&self.state).view.clone()
    }

    /// Replaces `view` with the current one if it is out of date, and returns whether it was.
    #[inline]
    pub(crate) fn update(&self, view: &mut Arc<View>) -> bool {
        let stale = view.version != self.version.load(Acquire);
        if stale {
            *view = self.view();
        }
        stale
    }

    pub(crate) fn give_up_gso(&self, error: &io::Error) {
        if self.gso.swap(false, Relaxed) {
            tracing::warn!(%error, "the interface refuses GSO: sending datagrams one by one");
        }
    }

    fn publish_sockets(&self, state: &mut State) {
        self.publish(state, state.view.link.clone(), state.view.host.clone());
    }

    fn publish(&self, state: &mut State, link: Arc<Link>, host: Arc<[IpAddr]>) {
        let sockets = state.sockets().cloned().collect();
        state.view = Arc::new(View::new(state.view.version + 1, link, host, sockets));
        self.version.store(state.view.version, Release);
        self.wake();
    }
}

/// Opens a socket only to see what buffer size and GSO the kernel grants, for a link that has no address to bind yet.
fn sample_socket(link: &Link) -> Result<Arc<UdpSocket>, Error> {
    let any = Address { ip: Ipv4Addr::UNSPECIFIED.into(), interface: link.ifindex };
    UdpSocket::of_range(link, any, 0).map(Arc::new).map_err(Error::during("open a UDP socket"))
}

impl State {
    fn addresses(&self) -> Vec<Address> {
        self.endpoints.iter().map(|endpoint| endpoint.address).collect()
    }

    fn sockets(&self) -> impl Iterator<Item = &Arc<UdpSocket>> {
        self.endpoints
            .iter()
            .flat_map(Endpoint::sockets)
            .chain(self.groups.values().map(|group| &group.socket))
    }
}
