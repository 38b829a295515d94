//! One member's part in keeping the kernel's steering right, and in forwarding while it is not.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{OwnedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::claims::{self, Bytes, ServiceLocks};
use super::forwarded::Forwarded;
use super::mesh::{Event, Mesh, Neighbour, Received};
use super::message::{self, Message};
use super::probe::Prober;
use super::profile::{GroupSocket, Member, Profile, Service};
use super::steering::{self, Addressee, STEERED_SERVICES};
use crate::alarm::Alarm;
use crate::descriptor::Private;
use crate::socket::UdpSocket;
use crate::{Datagrams, Error, Link, Notice, QP_RANGE};

/// Milliseconds between repairs after a change, for as long as an index is in doubt. A killed
/// process's io_uring keeps its sockets for a while after its neighbours hear it hang up.
const REPAIR_DELAYS: [u64; 12] = [5, 5, 5, 5, 10, 10, 20, 40, 100, 200, 600, 2000];
/// The least time between repairs that traffic or claims ask for.
const REPAIR_INTERVAL: Duration = Duration::from_millis(20);
const BACKLOG_RETRY: Duration = Duration::from_millis(100);
/// Keeps one busy neighbour from holding the lock.
const FORWARDS_AT_A_TIME: usize = 64;

pub(super) struct Group {
    /// In the order of `me.profile.sockets`. First, so that the sockets close before the mesh does.
    probers: Vec<Prober>,
    me: Member,
    udp_port: u16,
    more_ranges: Vec<Private<OwnedFd>>,
    locks: ServiceLocks,
    mesh: Mesh,
    /// Multicast groups whose datagrams come over the mesh.
    pub relayed: HashSet<IpAddr>,
    forwarded: Arc<Forwarded>,
    alarm: Arc<Alarm>,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    announced: Profile,
    repairs_since_change: usize,
    last_repair: Instant,
    /// A datagram went to the wrong member since the last repair, so every index is in doubt.
    misdelivered: bool,
    /// False where the kernel takes no program, and everything is forwarded.
    steers: bool,
}

impl Group {
    pub fn join(
        udp_port: u16,
        loopback_only: bool,
        forwarded: Arc<Forwarded>,
        alarm: Arc<Alarm>,
    ) -> Result<Group, Error> {
        let (range, listener) = claims::claim_range(udp_port)?;
        let profile = Profile { loopback_only, ranges: vec![range], sockets: Vec::new() };
        let me = Member { profile: profile.clone(), services: Vec::new() };
        Ok(Group {
            probers: Vec::new(),
            mesh: Mesh::join(udp_port, listener, &me)
                .map_err(Error::during("reach the port's other users"))?,
            me,
            udp_port,
            more_ranges: Vec::new(),
            locks: ServiceLocks::open(udp_port),
            relayed: HashSet::new(),
            forwarded,
            alarm,
            incoming: vec![0; message::MAX_LEN],
            outgoing: Vec::new(),
            announced: profile,
            repairs_since_change: 0,
            last_repair: Instant::now(),
            misdelivered: false,
            steers: true,
        })
    }

    pub fn raw(&self) -> RawFd {
        self.mesh.raw()
    }

    pub fn first_range(&self) -> u16 {
        self.me.profile.ranges[0]
    }

    pub fn is_everyone_introduced(&self) -> bool {
        self.mesh.neighbours.iter().all(|neighbour| neighbour.is_introduced)
    }

    pub fn is_settled(&self) -> bool {
        !self.steers || self.me.profile.sockets.iter().all(|socket| socket.index.is_some())
    }

    /// `claimed` runs before any packet is steered here.
    pub fn claim_range(&mut self, claimed: impl FnOnce(u16)) -> Result<u16, Error> {
        let (range, socket) = claims::claim_range(self.udp_port)?;
        claimed(range);
        self.more_ranges.push(socket);
        self.me.profile.ranges.push(range);
        self.start_repairs();
        Ok(range)
    }

    pub fn claim_service(&mut self, service: Service, link: Option<&Link>) -> Result<Bytes, Error> {
        let bytes = self.locks.bytes(service, link);
        if self.me.services.iter().any(|own| own.conflicts_with(&service))
            || !self.locks.try_lock(&bytes).map_err(Error::during("claim an RDMA port, which needs /proc"))?
        {
            // The holder has announced its claim, but that may be unread.
            self.serve();
            let members = self.mesh.neighbours.iter().map(|neighbour| &neighbour.member).chain([&self.me]);
            let mut claims = members.flat_map(|member| &member.services).chain([&service]);
            let wildcard = claims.any(|claim| claim.is_wildcard() && claim.conflicts_with(&service));
            return Err(Error::ServiceInUse { service: service.id, wildcard });
        }
        self.me.services.push(service);
        self.mesh.announce(&Message::Claim(vec![service]), &self.me);
        self.service_changed(self.me.services.len() - 1);
        Ok(bytes)
    }

    pub fn release_service(&mut self, service: Service, bytes: &Bytes) {
        let Some(position) = self.me.services.iter().position(|own| *own == service) else { return };
        self.me.services.remove(position);
        self.mesh.announce(&Message::Release(service), &self.me);
        self.service_changed(position);
        self.locks.unlock(bytes);
    }

    fn service_changed(&mut self, position: usize) {
        if position < STEERED_SERVICES && !self.mesh.neighbours.is_empty() {
            self.repair_soon();
        }
    }

    pub fn set_sockets(&mut self, sockets: &[Arc<UdpSocket>]) {
        let mut old: Vec<_> = self.probers.drain(..).zip(self.me.profile.sockets.drain(..)).collect();
        for socket in sockets {
            let (prober, socket) =
                match old.iter().position(|(prober, _)| Arc::ptr_eq(&prober.socket, socket)) {
                    Some(position) => old.swap_remove(position),
                    None => (Prober::new(socket.clone()), GroupSocket { address: socket.local, index: None }),
                };
            self.probers.push(prober);
            self.me.profile.sockets.push(socket);
        }
        self.start_repairs();
    }

    /// Does whatever is due.
    pub fn serve(&mut self) {
        let (mut changed, mut due) = (false, false);
        for event in self.mesh.events() {
            match event {
                Event::Timer => due = true,
                Event::Callers => changed |= self.accept_callers(),
                Event::Neighbour(token) => {
                    changed |= self.mesh.flush_and_find(token).is_some_and(|at| self.read_messages(at))
                }
            }
        }
        if due && self.mesh.has_backlog {
            changed |= self.accept_callers();
        }
        if changed {
            self.start_repairs();
        } else if due {
            self.repair();
        }
    }

    /// Says whether the program may have to change.
    fn accept_callers(&mut self) -> bool {
        let (known, had_backlog) = (self.mesh.neighbours.len(), self.mesh.has_backlog);
        self.mesh.accept_callers(&self.me);
        if self.mesh.has_backlog {
            self.mesh.set_timer_within(BACKLOG_RETRY);
        }
        (known..self.mesh.neighbours.len())
            .rev()
            .fold(had_backlog, |changed, at| self.read_messages(at) | changed)
    }

    /// Reads what a neighbour has sent. Says whether the program has to change.
    fn read_messages(&mut self, position: usize) -> bool {
        let (mut changed, mut forwards, mut was_forwarded) = (false, 0, false);
        while forwards < FORWARDS_AT_A_TIME {
            let neighbour = &mut self.mesh.neighbours[position];
            let message = match neighbour.receive(&mut self.incoming) {
                Received::Message(bytes) => Message::decode(bytes),
                Received::Nothing => break,
                Received::HangUp => {
                    self.on_hang_up(position);
                    return true;
                }
            };
            let member = &mut neighbour.member;
            match message {
                Some(Message::Profile(profile)) => {
                    changed |= !(member.profile.sockets.is_empty() && profile.sockets.is_empty());
                    (member.profile, neighbour.is_introduced) = (profile, true);
                }
                Some(Message::Claim(services)) => member.services.extend(services),
                Some(Message::Release(service)) => member.services.retain(|claim| *claim != service),
                Some(Message::ReleaseAll) => member.services.clear(),
                Some(Message::Forward(datagrams)) => {
                    let unicast = !datagrams.destination.is_multicast();
                    if unicast || self.relayed.contains(&datagrams.destination) {
                        self.forwarded.push(datagrams);
                    }
                    (forwards, was_forwarded) = (forwards + 1, was_forwarded | unicast);
                }
                None => {}
            }
        }
        if was_forwarded {
            self.misdelivery();
        }
        changed
    }

    fn on_hang_up(&mut self, position: usize) {
        let gone = self.mesh.remove(position);
        if self.mesh.neighbours.iter().all(|neighbour| neighbour.member.name() != gone.name()) {
            for range in gone.profile.ranges {
                self.alarm.post(Notice::NeighbourGone { qp_range: u32::from(range) * QP_RANGE });
            }
        }
    }

    pub fn on_probe(&mut self, address: SocketAddr, probe: &[u8]) {
        let mut sockets = self.me.profile.sockets.iter_mut().zip(&mut self.probers);
        if let Some((socket, prober)) = sockets.find(|(socket, _)| socket.address == address)
            && let Some(index) = prober.index_from(probe)
            && socket.index.replace(index) != Some(index)
        {
            tracing::debug!(%address, index, "found the socket's place in its group");
            self.mesh.set_timer_within(Duration::ZERO);
        }
    }

    /// Passes on datagrams that arrived at `address`, and says whether this member takes them too.
    /// It takes those that have no owner, so as to count or reject them.
    pub fn forward(&mut self, addressee: Addressee, address: SocketAddr, datagrams: Datagrams<'_>) -> bool {
        if let Addressee::Service(service) = addressee
            && self.me.claims(service, address) == Some(true)
        {
            return true;
        }
        // The owner announced its claim before any packet was sent to it, but that may be unread.
        self.serve();
        Message::Forward(datagrams).encode(&mut self.outgoing);
        let keep = self.pass_on(addressee, address, datagrams.source.ip());

        if !keep {
            self.misdelivery();
        }
        keep
    }

    fn pass_on(&self, addressee: Addressee, address: SocketAddr, source: IpAddr) -> bool {
        // A default device takes only what is sure to be from this host. IPv4 drops a packet from
        // outside that has one of the host's addresses as its source; IPv6 does not.
        let local = self.me.profile.loopback_only
            || source.is_loopback()
            || (source.is_ipv4() && source == address.ip());
        let mut eligible = self.mesh.neighbours.iter().filter(|neighbour| {
            local || (neighbour.is_introduced && !neighbour.member.profile.loopback_only)
        });
        let owner = match addressee {
            Addressee::Range(range) => {
                let owns = |neighbour: &&Neighbour| neighbour.member.profile.ranges.contains(&range);
                let owner = eligible.find(owns);
                // To answer for a stopped owner would tell its peers that it has died.
                if owner.is_none() && self.mesh.neighbours.iter().filter(owns).any(|it| !it.is_introduced) {
                    return false;
                }
                owner
            }
            Addressee::Service(service) => {
                let claim = |neighbour: &&Neighbour| neighbour.member.claims(service, address);
                let best =
                    eligible.max_by_key(claim).filter(|best| claim(best) > self.me.claims(service, address));
                if best.is_none() && self.may_have_stopped_listener(service, address) {
                    return false;
                }
                best
            }
            Addressee::Everyone => {
                let indexed =
                    self.mesh.distinct().filter(|neighbour| neighbour.member.socket(address).is_some());
                indexed
                    .filter(|neighbour| local || !neighbour.member.profile.loopback_only)
                    .for_each(|to| self.send(to));
                None
            }
            Addressee::Anyone | Addressee::Prober => None,
        };
        owner.inspect(|owner| self.send(owner)).is_none()
    }

    /// A request for a stopped listener is better lost, and sent again, than rejected.
    fn may_have_stopped_listener(&self, service: u32, address: SocketAddr) -> bool {
        let service = Service { id: service, address: Some(address.ip()) };
        (self.mesh.has_backlog || !self.is_everyone_introduced())
            && self.locks.held_by_another(&self.locks.bytes(service, None)).unwrap_or(false)
    }

    /// Gives a multicast datagram to each loopback device that has joined its group.
    pub fn relay(&mut self, datagrams: Datagrams<'_>) {
        // A new member's connection may wait to be accepted.
        self.serve();
        Message::Forward(datagrams).encode(&mut self.outgoing);
        for neighbour in self.mesh.distinct().filter(|neighbour| neighbour.member.profile.loopback_only) {
            self.send(neighbour);
        }
        if self.relayed.contains(&datagrams.destination) {
            self.forwarded.push(datagrams);
        }
        if !self.forwarded.is_empty() {
            self.alarm.ring();
        }
    }

    fn send(&self, neighbour: &Neighbour) {
        if let Err(error) = neighbour.send(&self.outgoing) {
            tracing::debug!(%error, "a datagram for a neighbour is lost");
        }
    }

    fn misdelivery(&mut self) {
        if self.steers {
            self.misdelivered = true;
            self.mesh.set_timer_within(REPAIR_INTERVAL.saturating_sub(self.last_repair.elapsed()));
        }
    }

    fn repair_soon(&mut self) {
        match REPAIR_INTERVAL.checked_sub(self.last_repair.elapsed()) {
            Some(delay) => self.mesh.set_timer_within(delay),
            None => self.start_repairs(),
        }
    }

    /// Repairs now and at least once more, in case a neighbour that knew less overwrites the program.
    pub fn start_repairs(&mut self) {
        self.repairs_since_change = 0;
        self.repair();
    }

    /// Tells the neighbours what is new, attaches the program, and probes the indexes in doubt.
    fn repair(&mut self) {
        if self.announced != self.me.profile {
            self.announced = self.me.profile.clone();
            self.mesh.announce(&Message::Profile(self.announced.clone()), &self.me);
        }
        self.last_repair = Instant::now();
        if self.mesh.has_backlog {
            // A steering program without the members that wait to be accepted would replace their better one.
            return self.mesh.set_timer_within(BACKLOG_RETRY);
        }
        let others = self.mesh.distinct().map(|neighbour| &neighbour.member);
        let members: Vec<&Member> = [&self.me].into_iter().chain(others).collect();
        let (misdelivered, mut doubts) = (std::mem::take(&mut self.misdelivered), false);
        for (prober, socket) in self.probers.iter_mut().zip(&self.me.profile.sockets) {
            let attach =
                |services| prober.socket.steer(&steering::program(&members, socket.address, services));
            let attached = attach(STEERED_SERVICES).or_else(|_| attach(0));
            if let (Err(error), true) = (&attached, self.steers) {
                tracing::info!(%error, "the kernel does not steer packets: they are forwarded instead");
            }
            self.steers = attached.is_ok();
            if self.steers && (misdelivered || is_in_doubt(socket, &members)) {
                prober.send(members.len().max(socket.index.unwrap_or(0).into()) + 1);
                doubts = true;
            }
        }
        if let Some(&delay) =
            REPAIR_DELAYS.get(self.repairs_since_change).filter(|_| doubts || self.repairs_since_change == 0)
        {
            self.repairs_since_change += 1;
            self.mesh.set_timer_within(Duration::from_millis(delay));
        }
    }
}

/// When a socket closes, the kernel gives its index to the group's last socket, and moves no other.
/// The index that this one has on record is then past the end of the group, or equal to a newcomer's.
fn is_in_doubt(socket: &GroupSocket, members: &[&Member]) -> bool {
    let sockets = members.iter().filter_map(|member| member.socket(socket.address));
    socket.index.is_none_or(|index| {
        usize::from(index) >= sockets.clone().count()
            || sockets.filter(|other| other.index == socket.index).count() > 1
    })
}
