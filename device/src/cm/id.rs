//! An id's addresses: binding, listening and resolving. Its connection is in `connect`.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Range;
use std::sync::Arc;

use rxe_core::cm::{CommId, ListenerId, Scope, Service};
use rxe_core::{Mtu, ensure};
use urxe_net::{Link, ProcessLocal};
use urxe_runtime::os::sync::{Mutex, MutexGuard};

use super::agent::{Listener, WithIds};
use super::channel::{EventSink, Queue};
use super::ports::Sharing;
use super::routing::Links;
use super::{EventChannel, EventKind, Path, PortSpace, inherited};
use crate::verbs::{Context, QpType};
use crate::{Error, Result};
use urxe_runtime::driver::Engine;

/// Linux's default `ip_local_port_range`.
const EPHEMERAL_PORTS: Range<u16> = 32768..61000;

/// Settings of an [`Id`]. A change takes effect at the next call that uses the setting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// The IP traffic class of the connections that this id makes, in both directions.
    pub traffic_class: u8,
    /// The QP's retransmit timeout as an exponent: 4.096 µs × 2^n. `None` means 17.
    pub ack_timeout: Option<u8>,
    /// Lets several ids bind one port, if they all set this and none of them listens.
    pub reuse_address: bool,
    /// Keeps a listener on `::` from taking IPv4 requests.
    pub ipv6_only: bool,
}

/// A listener, or one end of a connection. Dropping it rejects or disconnects its peer.
pub struct Id {
    pub(super) sink: Arc<EventSink>,
    pub(super) space: PortSpace,
    pub(super) qp_type: QpType,
    devices: Vec<Context>,
    state: Box<ProcessLocal<Mutex<State>>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Phase {
    #[default]
    Unresolved,
    Listening,
    Resolved(Path),
    /// From the connection request until the id is closed.
    Connection(Path, CommId),
    Closed,
}

/// The address and port that an id is bound to, on one device or on all of them.
#[derive(Clone, Copy)]
struct Binding {
    address: SocketAddr,
    scope: Scope,
    is_ephemeral: bool,
}

#[derive(Default)]
pub(super) struct State {
    pub phase: Phase,
    pub options: Options,
    binding: Option<Binding>,
    /// The index of the id's device in `Id::devices`, once it is known.
    device: Option<usize>,
    /// The RNR retry count that this side gave its peer.
    pub peers_rnr_retry: Option<u8>,
}

impl Id {
    /// Creates an id for QPs of `qp_type`. Its address will later select one of `devices`.
    pub fn new(
        channel: &EventChannel,
        devices: &[Context],
        space: PortSpace,
        qp_type: QpType,
    ) -> Result<Self> {
        let queue = channel.queue()?;
        rxe_core::allocation::ensure_room(0)?;
        ensure!(!devices.is_empty(), ENODEV, "an id needs at least one device");
        devices.iter().try_for_each(|device| device.running()?.start_exit_worker())?;
        let id = Self::with_state(devices.to_vec(), space, qp_type, State::default());
        id.sink.move_to(queue);
        Ok(id)
    }

    pub(super) fn requested(listener: &Listener, path: Path, connection: CommId) -> Self {
        let state = State { phase: Phase::Connection(path, connection), device: Some(0), ..State::default() };
        Self::with_state(vec![listener.device.clone()], listener.space, listener.qp_type, state)
    }

    fn with_state(devices: Vec<Context>, space: PortSpace, qp_type: QpType, state: State) -> Self {
        Self {
            sink: EventSink::new(space),
            space,
            qp_type,
            devices,
            state: ProcessLocal::new(Mutex::new(state)).into(),
        }
    }

    /// Called when the program takes this id's connection request from `queue`. Frees its backlog slot.
    pub(super) fn hand_over(&self, queue: &Arc<Queue>) -> Result<()> {
        self.sink.move_to(queue);
        if let Phase::Connection(_, connection) = self.lock()?.phase {
            self.devices[0].engine()?.with_ids(|agent, _| agent.manager.take_request(connection));
        }
        Ok(())
    }

    /// Returns the number that identifies this id in its events. The process never reuses it.
    pub fn token(&self) -> u64 {
        self.sink.token
    }

    /// Returns the device on which to create the QP, once the id has an address other than a wildcard.
    pub fn context(&self) -> Option<&Context> {
        self.lock().ok()?.device.map(|index| &self.devices[index])
    }

    /// Returns the LID of `address` in the subnet of the id's device, or 0 if it has none.
    #[doc(hidden)]
    pub fn lid_of(&self, address: IpAddr) -> u16 {
        let engine = self.context().and_then(|context| context.engine().ok());
        engine.map_or(0, |engine| engine.port.link().lid_of(address))
    }

    /// Returns the local address and port, once the id has them.
    pub fn local_address(&self) -> Option<SocketAddr> {
        self.path().map(|path| path.local).or_else(|| Some(self.lock().ok()?.binding?.address))
    }

    /// Returns the path to the peer, once the address is resolved or a request has arrived.
    pub fn path(&self) -> Option<Path> {
        let state = self.lock().ok()?;
        let mut path = match state.phase {
            Phase::Resolved(path) => state.with_options(path),
            Phase::Connection(path, _) => self.agreement(&state).map_or(path, |(agreed, _)| agreed),
            _ => return None,
        };
        let link = self.context_in(&state).ok()?.engine().ok()?.port.link();
        (path.local, path.remote) = (link.scoped(path.local), link.scoped(path.remote));
        Some(path)
    }

    /// Changes the id's settings.
    pub fn configure(&self, change: impl FnOnce(&mut Options)) -> Result<()> {
        let mut options = self.lock()?.options;
        change(&mut options);
        ensure!(
            options.ack_timeout.is_none_or(|timeout| timeout < 32),
            EINVAL,
            "an ACK timeout is at most 31"
        );
        self.lock()?.options = options;
        Ok(())
    }

    /// Binds to an address and port, or to any free port if that is 0. A wildcard address covers all devices.
    ///
    /// If an id of any process on the host holds the port, this fails with `EADDRINUSE`, or with
    /// `EADDRNOTAVAIL` if either address is a wildcard.
    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        let mut state = self.lock()?;
        let sharing = state.sharing();
        self.bind_as(&mut state, address, sharing)
    }

    /// Listens for requests. At most `backlog` of them wait on the channel; 0 means the maximum of 1,024.
    pub fn listen(&self, backlog: usize) -> Result<()> {
        let mut state = self.lock()?;
        let can_listen = matches!(state.phase, Phase::Unresolved | Phase::Listening);
        ensure!(can_listen, EINVAL, "an id that has a peer cannot listen");
        if state.binding.is_none() {
            self.bind_as(&mut state, (Ipv4Addr::UNSPECIFIED, 0).into(), Sharing::Exclusive)?;
        }
        let Some(Binding { address, scope, .. }) = state.binding else { return Ok(()) };
        let service = Service::new(self.space, address.port());
        self.hold(state.device, service, scope, Sharing::Exclusive)?;
        for device in self.devices_at(state.device) {
            let (sink, space, qp_type) = (self.sink.clone(), self.space, self.qp_type);
            let listener = Listener { sink, device: device.clone(), space, qp_type };
            device.engine()?.with_ids(|agent, _| agent.listen(listener, service, scope, backlog));
        }
        state.phase = Phase::Listening;
        tracing::info!("listening on {address}");
        Ok(())
    }

    /// Chooses the device and the local address that lead to `destination`. It sends nothing.
    ///
    /// `source` is ignored if the id is already bound.
    pub fn resolve(&self, source: Option<SocketAddr>, destination: SocketAddr) -> Result<()> {
        let mut state = self.lock()?;
        ensure!(state.phase == Phase::Unresolved, EINVAL, "the id listens, or has a peer already");
        let source = state.binding.map(|binding| binding.address).or(source);
        let links = self.links();
        let (device, local, remote) =
            links.route(source.filter(|it| !it.ip().is_unspecified()), destination)?;
        let mut local = links.links[device].scoped((local, source.map_or(0, |source| source.port())).into());
        match state.binding {
            None => {
                let sharing = if local.port() == 0 { Sharing::Source } else { state.sharing() };
                self.bind_as(&mut state, local, sharing)?;
            }
            Some(Binding { scope, is_ephemeral: true, .. }) => {
                self.hold(state.device, Service::new(self.space, local.port()), scope, Sharing::Source)?;
            }
            Some(_) => {}
        }
        local.set_port(state.binding.map_or(0, |binding| binding.address.port()));
        let remote = (remote, destination.port()).into();
        state.phase = Phase::Resolved(Path::new(local, remote, Mtu::for_link(links.links[device].mtu)));
        state.device = Some(device);
        Ok(())
    }

    /// Moves the id and its pending events to another channel.
    pub fn migrate(&self, channel: &EventChannel) -> Result<()> {
        let _open = self.lock_open()?;
        self.sink.move_to(channel.queue()?);
        Ok(())
    }

    /// Queues an [`EventKind::User`] event for this id, which wakes a thread that waits on its channel.
    pub fn post(&self, value: u64) -> Result<()> {
        let _open = self.lock_open()?;
        self.sink.post(EventKind::User(value));
        Ok(())
    }

    /// Closes the id as dropping it does: tells the peer, frees the port and withdraws pending events.
    pub fn close(&self) {
        let Ok(mut state) = self.lock() else { return };
        if let Phase::Connection(_, connection) = state.phase
            && let Ok(engine) = self.context_in(&state).and_then(Context::engine)
        {
            engine.with_ids(|agent, now| agent.release(now, connection));
        }
        if let Some(binding) = state.binding.take() {
            self.release(Service::new(self.space, binding.address.port()));
        }
        state.phase = Phase::Closed;
        drop(state);
        drop(self.sink.close());
    }

    pub(super) fn lock(&self) -> Result<MutexGuard<'_, State>> {
        self.state.get().map(Mutex::lock).ok_or_else(inherited)
    }

    fn lock_open(&self) -> Result<MutexGuard<'_, State>> {
        let state = self.lock()?;
        ensure!(state.phase != Phase::Closed, EINVAL, "the id is closed");
        Ok(state)
    }

    pub(super) fn context_in(&self, state: &State) -> Result<&Context> {
        let no_device =
            || Error::new(libc::EINVAL, "the id has no device yet: bind or resolve an address first");
        state.device.map(|index| &self.devices[index]).ok_or_else(no_device)
    }

    fn devices_at(&self, device: Option<usize>) -> &[Context] {
        device.map_or(&self.devices, |index| &self.devices[index..=index])
    }

    fn links(&self) -> Links {
        let link = |engine: &Arc<Engine>| match engine.identity.is_removed() {
            true => Arc::new(Link { addresses: Vec::new(), ..Link::clone(&engine.port.link()) }),
            false => engine.port.link(),
        };
        Links {
            links: engines(&self.devices).map(link).collect(),
            default_devices: engines(&self.devices).map(|engine| engine.config.devices).max().unwrap_or(1),
        }
    }

    /// Returns true if an id of this process holds `port` on one of this id's devices.
    pub(super) fn is_bound_in_process(&self, port: u16) -> bool {
        let service = Service::new(self.space, port);
        engines(&self.devices).any(|engine| engine.with_ids(|agent, _| agent.ids.ports.is_held(service)))
    }

    fn bind_as(&self, state: &mut State, mut address: SocketAddr, sharing: Sharing) -> Result<()> {
        let is_fresh = state.binding.is_none() && state.phase == Phase::Unresolved;
        ensure!(is_fresh, EINVAL, "the id has an address already");
        let (device, scope) = match address.ip().to_canonical() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => (None, Scope::AnyV4),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) if state.options.ipv6_only => (None, Scope::AnyV6),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => (None, Scope::Any),
            ip => match self.links().locate(address) {
                // Linux binds a loopback address without a device, and libfabric relies on that at startup.
                Err(_) if ip.is_loopback() && !self.links().is_default_device_address(ip) => {
                    (None, Scope::Address(ip))
                }
                found => found.map(|(device, ip)| (Some(device), Scope::Address(ip)))?,
            },
        };
        let take = |port| {
            let service = Service::new(self.space, port);
            self.hold(device, service, scope, sharing).inspect_err(|_| self.release(service))
        };
        let is_ephemeral = address.port() == 0;
        match is_ephemeral {
            true => address.set_port(free_port(take)?),
            false => take(address.port())?,
        }
        (state.binding, state.device) = (Some(Binding { address, scope, is_ephemeral }), device);
        Ok(())
    }

    fn hold(&self, device: Option<usize>, service: Service, scope: Scope, sharing: Sharing) -> Result<()> {
        // Claim a loopback address that no device has on the first device only, or the claims would collide.
        let device = device.or(matches!(scope, Scope::Address(_)).then_some(0));
        engines(self.devices_at(device)).try_for_each(|engine| {
            engine
                .with_ids(|agent, _| agent.ids.ports.hold(&engine.port, service, scope, sharing, &self.sink))
        })
    }

    fn release(&self, service: Service) {
        for engine in engines(&self.devices) {
            engine.with_ids(|agent, _| agent.unbind(ListenerId(self.token()), service));
        }
    }
}

impl State {
    pub fn with_options(&self, mut path: Path) -> Path {
        path.traffic_class = self.options.traffic_class;
        path.ack_timeout = self.options.ack_timeout.unwrap_or(path.ack_timeout);
        path
    }

    fn sharing(&self) -> Sharing {
        if self.options.reuse_address { Sharing::Shared } else { Sharing::Exclusive }
    }
}

/// Returns the engines of `devices`, skipping any that were opened before a fork.
fn engines(devices: &[Context]) -> impl Iterator<Item = &Arc<Engine>> {
    devices.iter().flat_map(Context::engine)
}

/// Tries every ephemeral port, in a random order.
fn free_port(take: impl Fn(u16) -> Result<()>) -> Result<u16> {
    // The count is 8 × 3,529, so an odd stride below that prime reaches every port. With a stride of
    // one, used ports would form ever longer runs.
    let count = EPHEMERAL_PORTS.len();
    let (first, stride) = (fastrand::usize(..count), fastrand::usize(..count / 8 - 1) | 1);
    for port in (0..count).map(|step| EPHEMERAL_PORTS.start + ((first + step * stride) % count) as u16) {
        match take(port) {
            Err(error) if matches!(error.errno(), libc::EADDRINUSE | libc::EADDRNOTAVAIL) => {}
            taken => return taken.map(|()| port),
        }
    }
    Err(Error::new(libc::EADDRNOTAVAIL, "every ephemeral RDMA port is in use: destroy some ids"))
}

impl Drop for Id {
    fn drop(&mut self) {
        self.close();
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Id").field("token", &self.token()).finish_non_exhaustive()
    }
}
