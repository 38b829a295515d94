//! Decides for each received datagram whether this device takes it or passes it to a neighbour.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;

use super::range::{is_in_use, is_ownable, range_of};
use super::services::Request;
use super::{Member, steering, tunnel};
use crate::fork::descriptor::Private;
use crate::socket::{Role, UdpSocket};
use crate::view::View;
use crate::{Addressee, Datagrams, Setting, Sink, lock};

impl Member {
    /// Gives `sink` this device's share of what `socket` has received, and passes on the rest. Returns the number
    /// of deliveries.
    #[inline]
    pub fn demux(
        &self,
        view: &View,
        socket: &UdpSocket,
        datagrams: Datagrams<'_>,
        sink: &mut impl Sink,
    ) -> usize {
        let source = datagrams.source.ip();
        // A sandbox may ignore the socket's filter.
        if socket.is_host_only && source != datagrams.destination && !view.is_local(source) {
            return 0;
        }
        let is_own = |packet| matches!(Addressee::of(packet), Addressee::Qp(qp) if self.owns(range_of(qp)));
        if datagrams.segments().all(is_own) || socket.role == Role::Multicast {
            sink.receive(datagrams);
            return 1;
        }
        // A batch is steered by its first datagram, so it may hold packets for several devices.
        let alone = |bytes| Datagrams { bytes, ..datagrams };
        let kept = datagrams.segments().filter_map(|packet| self.demux_one(view, socket, alone(packet)));
        let Datagrams { waited, mut follows_overflow, .. } = datagrams;
        let deliver = |packet| {
            sink.receive(Datagrams {
                waited,
                follows_overflow: std::mem::take(&mut follows_overflow),
                ..packet
            })
        };
        kept.map(deliver).count()
    }

    /// Returns the packet if it is to be delivered here. A device takes packets that have no owner, so as to count or
    /// reject them.
    #[cold]
    fn demux_one<'a>(&self, view: &View, socket: &UdpSocket, packet: Datagrams<'a>) -> Option<Datagrams<'a>> {
        let is_local = view.is_local(packet.source.ip());
        let keep = match (socket.role, Addressee::of(packet.bytes)) {
            (Role::Tunnel(group), _) => {
                return tunnel::unwrap(packet.bytes).filter(|inner| inner.destination == group);
            }
            (_, Addressee::Qp(0)) => return self.on_qp0_datagram(view, socket, packet),
            (Role::Shared, Addressee::Qp(qp)) => !self.forward(socket, range_of(qp), &packet),
            (Role::Shared, Addressee::Withdrawal(_)) if !is_local => {
                let wrapped = tunnel::wrap(&packet);
                lock(&self.groups).listeners().for_each(|port| socket.send_on_host(port, &wrapped));
                true
            }
            (_, Addressee::Listener(id) | Addressee::Withdrawal(id)) => {
                !self.hand_over(socket, id, &packet, is_local)
            }
            _ => true,
        };
        keep.then_some(packet)
    }

    /// Handles a steering probe or a tunnelled packet, and returns the latter. Either is trusted only from a port that
    /// no other user can have: the shared one, or this device's own.
    fn on_qp0_datagram<'a>(
        &self,
        view: &View,
        socket: &UdpSocket,
        outer: Datagrams<'a>,
    ) -> Option<Datagrams<'a>> {
        let is_from = |port| outer.source == SocketAddr::new(outer.destination, port);
        let is_from_neighbour = is_from(self.names.udp_port);
        if let Some(index) = steering::probed_index(outer.bytes).filter(|_| is_from_neighbour) {
            lock(&self.groups).on_probe(socket, index);
            return None;
        }
        let is_trusted = is_from_neighbour || is_from(self.ports.of(self.first_range));
        let inner =
            tunnel::unwrap(outer.bytes).filter(|it| is_trusted && it.destination == outer.destination)?;
        let is_local = view.is_local(inner.source.ip());
        if !is_local && matches!(Addressee::of(inner.bytes), Addressee::Qp(_)) {
            lock(&self.groups).on_forwarded(socket);
        }
        (is_local || !view.link.loopback_only).then_some(inner)
    }

    /// Sends a packet on to the port of its range. Returns whether another device owns that range.
    fn forward(&self, socket: &UdpSocket, range: u16, packet: &Datagrams<'_>) -> bool {
        let mut owner = socket.local;
        owner.set_port(self.ports.of(range));
        let has_owner = is_ownable(range)
            && !self.owns(range)
            && match Private::open(|| {
                socket2::Socket::new(socket2::Domain::for_address(owner), socket2::Type::DGRAM, None)
            }) {
                Ok(trial) => is_in_use(&trial.bind(&owner.into())),
                // To answer for a device that lives would tell its peers that it has died.
                Err(_) => true,
            };
        if has_owner {
            socket.send_on_host(owner.port(), &tunnel::wrap(packet));
        }
        has_owner
    }

    /// Passes a request to the device that has claimed its service. Returns whether another device is to answer it.
    fn hand_over(&self, socket: &UdpSocket, id: u32, packet: &Datagrams<'_>, is_local: bool) -> bool {
        let services = lock(&self.services);
        if services.has(id, socket.address()) {
            return false;
        }
        match services.hand_over(id, socket.address(), &tunnel::wrap(packet)) {
            // A default device only tells its user of a request from outside.
            Ok(claim) => claim.is_some_and(|claim| is_local || claim.interface.is_some()),
            Err(error) => {
                tracing::info!(%error, "a request for RDMA port {} is lost", id & 0xffff);
                true
            }
        }
    }

    /// Sends a request that a neighbour has handed over to this device's own socket, so that it arrives like any
    /// packet.
    pub(super) fn take_request(&self, view: &View, Request { bytes, user }: &Request) {
        let is_request = |it: &Datagrams<'_>| {
            matches!(Addressee::of(it.bytes), Addressee::Listener(_) | Addressee::Withdrawal(_))
        };
        let Some(Datagrams { source, destination, .. }) = tunnel::unwrap(bytes).filter(is_request) else {
            return;
        };
        let (client, port) = (source.ip(), self.ports.of(self.first_range));
        // Only devices of one user share the port that other hosts send to.
        let is_trusted = [0, self.user, rustix::process::geteuid().as_raw()].contains(user);
        if view.is_local(client) || (is_trusted && !view.link.loopback_only) {
            view.socket_at(destination, port).into_iter().for_each(|socket| socket.send_on_host(port, bytes));
        } else if view.link.loopback_only && !self.has_warned_of_outsider.swap(true, Relaxed) {
            tracing::warn!(
                "{client} asks for a connection, but the default device serves only this host: give it an interface with {}",
                Setting::Netdev
            );
        }
    }
}
