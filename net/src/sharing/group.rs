//! One member's part in keeping the kernel's steering right, and in forwarding while it is not.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{OwnedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::claims::{self, Bytes, ServiceLocks};
use super::inbox::Inbox;
use super::mesh::{Event, Heard, Mesh, Neighbour};
use super::message::{self, Message};
use super::probe::Prober;
use super::profile::{Member, Profile, Seat, Service};
use super::steering::{self, Addressee, STEERED_SERVICES};
use crate::alarm::Alarm;
use crate::descriptor::Private;
use crate::socket::UdpSocket;
use crate::{Datagrams, Error, Link, Notice, QP_RANGE};

/// Milliseconds between repairs after a change, for as long as an index is in doubt. A killed
/// process's io_uring keeps its sockets for a while after its neighbours hear it hang up.
const FOLLOW_UPS: [u64; 12] = [5, 5, 5, 5, 10, 10, 20, 40, 100, 200, 600, 2000];
/// The least time between repairs that traffic or claims ask for.
const REPAIR_INTERVAL: Duration = Duration::from_millis(20);
const BACKLOG_RETRY: Duration = Duration::from_millis(100);
/// Keeps one busy neighbour from holding the lock.
const FORWARDS_AT_A_TIME: usize = 64;

pub(super) struct Group {
    /// In the order of `me.profile.seats`. First, so that the sockets close before the mesh does.
    probers: Vec<Prober>,
    me: Member,
    udp_port: u16,
    more_ranges: Vec<Private<OwnedFd>>,
    locks: ServiceLocks,
    mesh: Mesh,
    /// Multicast groups whose datagrams come over the mesh.
    pub relayed: HashSet<IpAddr>,
    inbox: Arc<Inbox>,
    alarm: Arc<Alarm>,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    announced: Profile,
    follow_ups: usize,
    last_repair: Instant,
    /// A datagram went astray since the last repair, so every index is in doubt.
    misdelivered: bool,
    /// False where the kernel takes no program, and everything is forwarded.
    steers: bool,
}

impl Group {
    pub fn join(
        udp_port: u16,
        loopback_only: bool,
        inbox: Arc<Inbox>,
        alarm: Arc<Alarm>,
    ) -> Result<Group, Error> {
        let (range, listener) = claims::claim_range(udp_port)?;
        let profile = Profile { loopback_only, ranges: vec![range], seats: Vec::new() };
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
            inbox,
            alarm,
            incoming: vec![0; message::MAX_LEN],
            outgoing: Vec::new(),
            announced: profile,
            follow_ups: 0,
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

    pub fn has_heard_everyone(&self) -> bool {
        self.mesh.neighbours.iter().all(|neighbour| neighbour.has_spoken)
    }

    pub fn is_settled(&self) -> bool {
        !self.steers || self.me.profile.seats.iter().all(|seat| seat.index.is_some())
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

    pub fn seat(&mut self, sockets: &[Arc<UdpSocket>]) {
        let mut old: Vec<_> = self.probers.drain(..).zip(self.me.profile.seats.drain(..)).collect();
        for socket in sockets {
            let (prober, seat) = match old.iter().position(|(prober, _)| Arc::ptr_eq(&prober.socket, socket))
            {
                Some(position) => old.swap_remove(position),
                None => (Prober::new(socket.clone()), Seat { address: socket.local, index: None }),
            };
            self.probers.push(prober);
            self.me.profile.seats.push(seat);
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
                Event::Neighbour(token) => changed |= self.mesh.attend(token).is_some_and(|at| self.hear(at)),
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
            self.mesh.remind(BACKLOG_RETRY);
        }
        (known..self.mesh.neighbours.len()).rev().fold(had_backlog, |changed, at| self.hear(at) | changed)
    }

    /// Reads what a neighbour has sent. Says whether the program has to change.
    fn hear(&mut self, position: usize) -> bool {
        let (mut changed, mut forwards, mut astray) = (false, 0, false);
        while forwards < FORWARDS_AT_A_TIME {
            let neighbour = &mut self.mesh.neighbours[position];
            let message = match neighbour.listen(&mut self.incoming) {
                Heard::Message(bytes) => Message::decode(bytes),
                Heard::Nothing => break,
                Heard::HangUp => {
                    self.mourn(position);
                    return true;
                }
            };
            let member = &mut neighbour.member;
            match message {
                Some(Message::Profile(profile)) => {
                    changed |= !(member.profile.seats.is_empty() && profile.seats.is_empty());
                    (member.profile, neighbour.has_spoken) = (profile, true);
                }
                Some(Message::Claim(services)) => member.services.extend(services),
                Some(Message::Release(service)) => member.services.retain(|claim| *claim != service),
                Some(Message::ReleaseAll) => member.services.clear(),
                Some(Message::Forward(datagrams)) => {
                    let unicast = !datagrams.destination.is_multicast();
                    if unicast || self.relayed.contains(&datagrams.destination) {
                        self.inbox.push(datagrams);
                    }
                    (forwards, astray) = (forwards + 1, astray | unicast);
                }
                None => {}
            }
        }
        if astray {
            self.misdelivery();
        }
        changed
    }

    fn mourn(&mut self, position: usize) {
        let gone = self.mesh.remove(position);
        if self.mesh.neighbours.iter().all(|neighbour| neighbour.member.name() != gone.name()) {
            for range in gone.profile.ranges {
                self.alarm.post(Notice::NeighbourGone { qp_range: u32::from(range) * QP_RANGE });
            }
        }
    }

    pub fn hear_probe(&mut self, address: SocketAddr, probe: &[u8]) {
        let mut seats = self.me.profile.seats.iter_mut().zip(&mut self.probers);
        if let Some((seat, prober)) = seats.find(|(seat, _)| seat.address == address)
            && let Some(index) = prober.hear(probe)
            && seat.index.replace(index) != Some(index)
        {
            tracing::debug!(%address, index, "found the socket's place in its group");
            self.mesh.remind(Duration::ZERO);
        }
    }

    /// Passes on datagrams that arrived at `address`, and says whether this member takes them too.
    /// It takes what is nobody's, so as to count or reject it.
    pub fn forward(&mut self, addressee: Addressee, address: SocketAddr, datagrams: Datagrams<'_>) -> bool {
        if let Addressee::Service(service) = addressee
            && self.me.claims(service, address) == Some(true)
        {
            return true;
        }
        // A claim is announced before it is used, so it is waiting to be read.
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
        let mut eligible =
            self.mesh.neighbours.iter().filter(|neighbour| {
                local || (neighbour.has_spoken && !neighbour.member.profile.loopback_only)
            });
        let owner = match addressee {
            Addressee::Range(range) => {
                let owns = |neighbour: &&Neighbour| neighbour.member.profile.ranges.contains(&range);
                let owner = eligible.find(owns);
                // To answer for a stopped owner would tell its peers that it has died.
                if owner.is_none() && self.mesh.neighbours.iter().filter(owns).any(|it| !it.has_spoken) {
                    return false;
                }
                owner
            }
            Addressee::Service(service) => {
                let claim = |neighbour: &&Neighbour| neighbour.member.claims(service, address);
                let best =
                    eligible.max_by_key(claim).filter(|best| claim(best) > self.me.claims(service, address));
                if best.is_none() && self.is_claimed_in_silence(service, address) {
                    return false;
                }
                best
            }
            Addressee::Everyone => {
                let seated =
                    self.mesh.distinct().filter(|neighbour| neighbour.member.seat(address).is_some());
                seated
                    .filter(|neighbour| local || !neighbour.member.profile.loopback_only)
                    .for_each(|to| self.send(to));
                None
            }
            Addressee::Anyone | Addressee::Prober => None,
        };
        owner.inspect(|owner| self.send(owner)).is_none()
    }

    /// A request for a stopped listener is better lost, and sent again, than rejected.
    fn is_claimed_in_silence(&self, service: u32, address: SocketAddr) -> bool {
        let service = Service { id: service, address: Some(address.ip()) };
        (self.mesh.has_backlog || !self.has_heard_everyone())
            && self.locks.held_by_another(&self.locks.bytes(service, None)).unwrap_or(false)
    }

    /// Gives a multicast datagram to each loopback device that has joined its group.
    pub fn relay(&mut self, datagrams: Datagrams<'_>) {
        // A newcomer's call may be waiting.
        self.serve();
        Message::Forward(datagrams).encode(&mut self.outgoing);
        for neighbour in self.mesh.distinct().filter(|neighbour| neighbour.member.profile.loopback_only) {
            self.send(neighbour);
        }
        if self.relayed.contains(&datagrams.destination) {
            self.inbox.push(datagrams);
        }
        if !self.inbox.is_empty() {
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
            self.mesh.remind(REPAIR_INTERVAL.saturating_sub(self.last_repair.elapsed()));
        }
    }

    fn repair_soon(&mut self) {
        match REPAIR_INTERVAL.checked_sub(self.last_repair.elapsed()) {
            Some(delay) => self.mesh.remind(delay),
            None => self.start_repairs(),
        }
    }

    /// Repairs now and at least once more, in case a neighbour that knew less overwrites the program.
    pub fn start_repairs(&mut self) {
        self.follow_ups = 0;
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
            // A program that leaves out the callers would undo theirs.
            return self.mesh.remind(BACKLOG_RETRY);
        }
        let others = self.mesh.distinct().map(|neighbour| &neighbour.member);
        let members: Vec<&Member> = [&self.me].into_iter().chain(others).collect();
        let (misdelivered, mut doubts) = (std::mem::take(&mut self.misdelivered), false);
        for (prober, seat) in self.probers.iter_mut().zip(&self.me.profile.seats) {
            let attach = |services| prober.socket.steer(&steering::program(&members, seat.address, services));
            let attached = attach(STEERED_SERVICES).or_else(|_| attach(0));
            if let (Err(error), true) = (&attached, self.steers) {
                tracing::info!(%error, "the kernel does not steer packets: they are forwarded instead");
            }
            self.steers = attached.is_ok();
            if self.steers && (misdelivered || is_in_doubt(seat, &members)) {
                prober.send(members.len().max(seat.index.unwrap_or(0).into()) + 1);
                doubts = true;
            }
        }
        if let Some(&delay) = FOLLOW_UPS.get(self.follow_ups).filter(|_| doubts || self.follow_ups == 0) {
            self.follow_ups += 1;
            self.mesh.remind(Duration::from_millis(delay));
        }
    }
}

/// When a socket closes, the group's last one takes its index. That one then thinks itself beyond
/// the end of the group, or where a newcomer is. No other moves.
fn is_in_doubt(seat: &Seat, members: &[&Member]) -> bool {
    let seats = members.iter().filter_map(|member| member.seat(seat.address));
    seat.index.is_none_or(|index| {
        usize::from(index) >= seats.clone().count()
            || seats.filter(|other| other.index == seat.index).count() > 1
    })
}
