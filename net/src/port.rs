//! The sockets of one device, kept in step with its link.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::alarm::Alarm;
use crate::link::Survey;
use crate::netlink::Monitor;
use crate::sharing::{Members, Service, ServiceClaim};
use crate::socket::UdpSocket;
use crate::spread::Spread;
use crate::timer::Timer;
use crate::{Config, Error, Link, Notice, Receiver, Route, Sender, lock};

/// The link and its sockets at one moment. Each user keeps one, so the packet path takes no lock.
pub(crate) struct View {
    version: u64,
    pub link: Arc<Link>,
    /// Those of the link's addresses, then those of multicast groups.
    pub sockets: Vec<Arc<UdpSocket>>,
}

impl View {
    #[inline]
    pub fn socket_for(&self, route: &Route, source_port: u16) -> io::Result<&UdpSocket> {
        if !self.reaches(route.destination) {
            return Err(io::Error::from_raw_os_error(libc::ENETUNREACH));
        }
        let socket = self.socket_of(route.source).and_then(|socket| socket.at_port(source_port));
        socket.ok_or_else(|| io::Error::from_raw_os_error(libc::EADDRNOTAVAIL))
    }

    #[inline]
    pub fn socket_of(&self, address: IpAddr) -> Option<&UdpSocket> {
        self.sockets.iter().map(Arc::as_ref).find(|socket| socket.local.ip() == address)
    }

    /// Whether `destination` is one other host.
    #[inline]
    pub fn is_remote(&self, destination: IpAddr) -> bool {
        let is_local = self.link.loopback_only || self.link.addresses.contains(&destination);
        !is_local && !destination.is_multicast()
    }

    /// Loopback has no route for IPv6 multicast, so that goes from member to member instead.
    #[inline]
    pub fn relays(&self, destination: IpAddr) -> bool {
        self.link.loopback_only && destination.is_ipv6() && destination.is_multicast()
    }

    /// Whether a socket may send to `destination`: those of a loopback device stay on the host.
    #[inline]
    pub fn reaches(&self, destination: IpAddr) -> bool {
        !self.link.loopback_only
            || destination.is_loopback()
            || (destination.is_ipv4() && destination.is_multicast())
            || self.link.addresses.contains(&destination)
    }
}

struct Group {
    joins: usize,
    /// `None` if the group is relayed.
    socket: Option<Arc<UdpSocket>>,
}

struct State {
    view: Arc<View>,
    unicast: Vec<Arc<UdpSocket>>,
    groups: HashMap<IpAddr, Group>,
}

pub struct Port {
    pub(crate) config: Config,
    receive_buffer: usize,
    gso: AtomicBool,
    version: AtomicU64,
    /// Locked before the lock of `members`. The sockets close first, so that neighbours who learn
    /// that this port has gone find its places empty.
    state: Mutex<State>,
    pub(crate) members: Members,
    pub(crate) spread: Spread,
    pub(crate) alarm: Arc<Alarm>,
    pub(crate) monitor: Monitor,
    pub(crate) timer: Timer,
}

impl Port {
    /// Binds the link's addresses and claims a first range of QP numbers. Once this returns, packets
    /// for that range reach the receiver.
    pub fn open(config: &Config) -> Result<(Arc<Port>, Receiver), Error> {
        if config.udp_port == 0 {
            return Err(Error::PortForbidden { port: 0 });
        }
        // Opened first, so that no change after the survey is missed.
        let monitor = Monitor::open().map_err(Error::during("watch the network interfaces"))?;
        let mut survey = Survey::settled(config.netdev.as_deref())?.with_an_address()?;
        let alarm = Arc::new(Alarm::new().map_err(Error::during("make an eventfd"))?);
        let members = Members::join(config.udp_port, survey.link.loopback_only, alarm.clone())?;
        let (unicast, failure) = bind(&mut survey, &[], config.udp_port);
        failure.map_or(Ok(()), Err)?;
        let link = Arc::new(survey.with_an_address()?.link);
        let view = Arc::new(View { version: 0, link, sockets: unicast.clone() });
        members.set_sockets(&unicast);
        let port = Arc::new(Port {
            config: config.clone(),
            receive_buffer: unicast[0].receive_buffer().map_err(Error::during("read SO_RCVBUF"))?,
            gso: unicast[0].has_gso().into(),
            version: 0.into(),
            state: Mutex::new(State { view, unicast, groups: HashMap::new() }),
            members,
            spread: Spread::new(),
            alarm,
            monitor,
            timer: Timer::new().map_err(Error::during("make a timerfd"))?,
        });
        let mut receiver = Receiver::new(port.clone());
        port.members.settle(&mut receiver);
        Ok((port, receiver))
    }

    pub fn link(&self) -> Arc<Link> {
        self.view().link.clone()
    }

    pub fn udp_port(&self) -> u16 {
        self.config.udp_port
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
        self.members.first_range()
    }

    /// Claims [`QP_RANGE`](crate::QP_RANGE) more QP numbers, and returns the first.
    pub fn claim_qp_range(&self) -> Result<u32, Error> {
        self.members.claim_range()
    }

    /// Claims the connection requests for `service`, the low 32 bits of a CM service id, on one
    /// address, on the device's addresses of one family (`0.0.0.0` or `::`), or on all of them.
    pub fn claim_service(&self, service: u32, address: Option<IpAddr>) -> Result<ServiceClaim, Error> {
        let default_device = self.config.netdev.is_none();
        let link = self.link();
        self.members.claim_service(Service { id: service, address }, (!default_device).then_some(&link))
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
        let link = state.view.link.clone();
        let socket = if state.view.relays(group) {
            self.members.set_relayed(group, true);
            None
        } else {
            let socket = UdpSocket::multicast(&link, group, self.udp_port());
            Some(Arc::new(socket.map_err(Error::during("join the multicast group"))?))
        };
        state.groups.insert(group, Group { joins: 1, socket });
        self.publish(&mut state, link);
        Ok(())
    }

    pub fn leave(&self, group: IpAddr) {
        let mut state = lock(&self.state);
        let Some(joined) = state.groups.get_mut(&group) else { return };
        joined.joins -= 1;
        if joined.joins == 0 {
            match state.groups.remove(&group).and_then(|left| left.socket) {
                // Idle senders may keep the socket open for a long time.
                Some(socket) => socket.leave(),
                None => self.members.set_relayed(group, false),
            }
            let link = state.view.link.clone();
            self.publish(&mut state, link);
        }
    }

    pub fn sender(self: &Arc<Self>) -> Sender {
        Sender::new(self.clone())
    }

    /// Ends the waiter's current or next sleep.
    #[inline]
    pub fn wake(&self) {
        self.alarm.ring();
    }

    /// Has the waiter wake after `delay`, in place of what was last asked for.
    pub fn wake_after(&self, delay: Duration) {
        self.timer.set(Some(delay));
    }

    pub(crate) fn view(&self) -> Arc<View> {
        lock(&self.state).view.clone()
    }

    /// Replaces `view` if it is out of date, and says so.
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

    /// Looks at the link again, binds its new addresses and closes those that have gone.
    pub(crate) fn follow_link(&self) {
        let mut state = lock(&self.state);
        let before = state.view.link.clone();
        let mut survey = match Survey::take(self.config.netdev.as_deref()) {
            Ok(survey) => survey,
            Err(Error::UnknownInterface { .. }) => Survey::of_lost(&before),
            Err(error) => return tracing::warn!(%error, "missed a change of the link"),
        };
        // A port that comes up is active only once its GID table has its lasting form.
        survey.link.up &= before.up || !survey.awaits_ipv6;
        let (unicast, failure) = bind(&mut survey, &state.unicast, self.udp_port());
        if let Some(error) = failure {
            tracing::warn!(%error, "an address is left out of the GID table");
        }
        let after = Arc::new(survey.link);
        if after != before || !unicast.iter().map(Arc::as_ptr).eq(state.unicast.iter().map(Arc::as_ptr)) {
            self.members.set_sockets(&unicast);
            state.unicast = unicast;
            self.publish(&mut state, after.clone());
        }
        if after != before {
            self.alarm.post(Notice::LinkChanged { before, after });
        }
    }

    fn publish(&self, state: &mut State, link: Arc<Link>) {
        let multicast = state.groups.values().flat_map(|group| &group.socket);
        let sockets = state.unicast.iter().chain(multicast).cloned().collect();
        state.view = Arc::new(View { version: state.view.version + 1, link, sockets });
        self.version.store(state.view.version, Release);
        self.wake();
    }
}

/// Gives each address a socket, from `bound` if it has one, and drops those that get none from the
/// survey. Also returns the first failure on an address that the device cannot do without.
fn bind(survey: &mut Survey, bound: &[Arc<UdpSocket>], port: u16) -> (Vec<Arc<UdpSocket>>, Option<Error>) {
    let (link, mut sockets, mut failure) = (survey.link.clone(), Vec::new(), None);
    survey.retain(|&address| {
        let old = bound.iter().find(|old| (old.local.ip(), old.ifindex) == (address.ip, address.interface));
        let socket = old.cloned().map_or_else(|| UdpSocket::unicast(&link, address, port).map(Arc::new), Ok);
        let Err(error) = socket.map(|socket| sockets.push(socket)) else { return true };
        tracing::info!(address = %address.ip, %error, "cannot bind");
        let essential = address.interface == link.ifindex;
        failure = failure.take().or(match error.raw_os_error() {
            Some(libc::EADDRNOTAVAIL | libc::EAFNOSUPPORT) => None,
            Some(libc::EADDRINUSE) if essential => Some(Error::PortHeld { address: address.ip, port }),
            Some(libc::EACCES) if essential && port < 1024 => Some(Error::PortForbidden { port }),
            errno if essential || errno == Some(libc::EMFILE) => {
                Some(Error::during("bind a UDP socket")(error))
            }
            _ => None,
        });
        false
    });
    (sockets, failure)
}
