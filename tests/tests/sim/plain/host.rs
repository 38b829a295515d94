//! A plain host on the simulated link: its QPs, and the conversion between their packets and frames.

use std::cell::{RefCell, RefMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::rc::Rc;

use rxe_core::wire::{Aeth, Body, GSI_QKEY, Header, Position, Service, Syndrome, icrc};
use rxe_core::{Extra, Instant, Psn, Qpn, RemoteAddress, Route};

use super::packet::{Packet, Request};
use super::referee::Referee;
use super::requester::Requester;
use super::responder::{MEMORY, Responder};
use super::{Habits, Message};
use crate::network::{Flushed, Frame, Net, envelope};
use crate::shared::fixture::End;
use crate::shared::forge;

/// The first QP number, as in kernel rxe.
const FIRST_QPN: u32 = 0x11;
const BTH_LEN: usize = 12;
const MAD_LEN: usize = 256;
const GSI: Service = Service::Ud { qkey: GSI_QKEY, source_qp: Qpn::GSI };

#[derive(Clone)]
pub struct PlainHost {
    pub ip: IpAddr,
    habits: Habits,
    qps: Rc<RefCell<Vec<Qp>>>,
    flushed: Flushed,
}

struct Qp {
    route: Route,
    qpn: Qpn,
    dest_qpn: Qpn,
    /// Both directions begin at this PSN.
    first_psn: Psn,
    requester: Requester,
    responder: Responder,
    referee: Referee,
    has_new_posts: bool,
}

/// Verbs.
impl PlainHost {
    /// Adds a plain host to a network that has none.
    pub fn join(net: &Net, habits: Habits) -> Self {
        let ip = match net.host(0).ip {
            IpAddr::V4(_) => Ipv4Addr::new(192, 0, 2, 200).into(),
            IpAddr::V6(_) => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 200).into(),
        };
        let host = Self { ip, habits, qps: Rc::default(), flushed: net.host(0).flushed.clone() };
        net.set_plain_host(host.clone());
        host
    }

    /// Connects a new QP to `end`, on the terms of its setup but with `read_slots` as `max_dest_rd_atomic`.
    /// The QP's memory starts as a copy of the end's.
    pub fn connect(&self, end: &mut End, read_slots: usize) -> PlainQp {
        let (setup, index) = (end.setup, self.qps.borrow().len());
        let (qpn, mtu) = (Qpn::new(FIRST_QPN + index as u32), setup.mtu.bytes() as usize);
        self.qps.borrow_mut().push(Qp {
            route: Route::new(self.ip, end.host.ip),
            qpn,
            dest_qpn: end.qp.qpn(),
            first_psn: Psn::new(setup.psn),
            requester: Requester::new(self.habits, mtu, setup.rd_atomic.into()),
            responder: Responder::new(self.habits, mtu, read_slots, end.memory.read(0, setup.memory)),
            referee: Referee::new(mtu, setup.rd_atomic.into()),
            has_new_posts: false,
        });
        end.connect(self.ip, qpn);
        PlainQp { host: self.clone(), index }
    }
}

pub struct PlainQp {
    host: PlainHost,
    index: usize,
}

impl PlainQp {
    fn qp(&self) -> RefMut<'_, Qp> {
        RefMut::map(self.host.qps.borrow_mut(), |qps| &mut qps[self.index])
    }

    pub fn post_send(&self, request: Request) {
        let mut qp = self.qp();
        qp.referee.peer_posts(&request);
        qp.requester.post(request);
        qp.has_new_posts = true;
    }

    /// Tells the referee of a request that the program at urxe's end has posted.
    pub fn expect(&self, request: &Request) {
        self.qp().referee.urxe_posts(request);
    }

    pub fn post_receive(&self) {
        self.qp().responder.receives += 1;
    }

    /// Returns the buffer of the next request that has completed.
    pub fn poll_send(&self) -> Option<Vec<u8>> {
        self.qp().requester.completed.pop_front()
    }

    pub fn poll_receive(&self) -> Option<Message> {
        self.qp().responder.received.pop_front()
    }

    pub fn remote(&self, offset: u64) -> RemoteAddress {
        MEMORY.offset(offset)
    }

    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        self.qp().responder.memory[offset..][..len].to_vec()
    }

    /// Returns how often this QP's requester has timed out.
    pub fn timeouts(&self) -> u32 {
        self.qp().requester.timeouts
    }

    /// Returns how many request packets urxe has retransmitted to this QP.
    pub fn repeats(&self) -> u32 {
        self.qp().referee.repeats
    }
}

/// The link's side.
impl PlainHost {
    pub fn deadline(&self) -> Instant {
        let due = |qp: &Qp| if qp.has_new_posts { Instant::default() } else { qp.requester.deadline() };
        self.qps.borrow().iter().map(due).min().unwrap_or(Instant::NEVER)
    }

    /// Checks a frame that is about to enter the link, if it is for this host.
    pub fn overhear(&self, frame: &Frame) {
        if frame.route.destination != self.ip {
            return;
        }
        let (header, payload) = parse(frame).expect("a packet is malformed or has a wrong ICRC");
        let is_cnp = header.body == Body::Cnp;
        let reserved_bits = [frame.bytes[4] & 0x3f, frame.bytes[8] & 0x7f];
        assert_eq!(reserved_bits, [0; 2], "{header:?} has reserved bits set");
        if header.dest_qp == Qpn::GSI {
            let is_mad = header.service == GSI && payload.len() == MAD_LEN;
            assert!(is_mad, "{header:?} with {} bytes is no MAD", payload.len());
        } else if !is_cnp {
            assert_eq!(header.service, Service::Rc);
            let qp = &mut self.qps.borrow_mut()[index(header.dest_qp)];
            let packet = qp.packet(&header, payload);
            qp.referee.urxe_sends(&packet);
        }
    }

    /// Takes this host's frames from those that have `arrived` at all hosts, and sends what is due.
    pub fn serve(&self, arrived: &[Frame], now: Instant) {
        let qps = &mut *self.qps.borrow_mut();
        for frame in
            arrived.iter().filter(|frame| [frame.route.source, frame.route.destination].contains(&self.ip))
        {
            let Some((header, payload)) = parse(frame) else { continue };
            let is_own = frame.route.source == self.ip;
            if header.dest_qp == Qpn::GSI {
                if !is_own {
                    self.answer_mad(frame.route.source, payload);
                }
            } else if is_own {
                let qp = &mut qps[index(frame.sender)];
                let packet = qp.packet(&header, payload);
                qp.referee.reaches_urxe(&packet);
            } else if header.body != Body::Cnp {
                self.receive(&mut qps[index(header.dest_qp)], &header, payload, now);
            }
        }
        for qp in qps {
            qp.has_new_posts = false;
            let requests = qp.requester.transmit(now);
            self.send(qp, &requests);
        }
    }

    fn receive(&self, qp: &mut Qp, header: &Header, payload: &[u8], now: Instant) {
        let packet = qp.packet(header, payload);
        if packet.body.is_response() {
            qp.requester.receive(&packet, now);
        } else {
            let answers = qp.responder.receive(&packet);
            self.send(qp, &answers);
        }
    }

    fn send(&self, qp: &Qp, packets: &[Packet]) {
        for packet in packets {
            let header =
                Header::new(Service::Rc, qp.dest_qpn, qp.first_psn + packet.number as u32, packet.body);
            let mut bytes =
                forge::packet(&Header { ack_request: packet.ack_request, ..header }, &packet.payload);
            if let Body::Ack(Aeth { syndrome: Syndrome::Ack, .. })
            | Body::ReadResponse(_, Some(_))
            | Body::AtomicAck(..) = packet.body
            {
                bytes[BTH_LEN] = self.habits.credits;
            }
            self.flushed.lock().push(Frame { sender: qp.qpn, ..Frame::sealed(qp.route, bytes) });
        }
    }

    /// The host's connection manager has no connections, so all that it does is to answer a disconnect request.
    /// Any other MAD is dropped, as is one of a class that a host does not know.
    fn answer_mad(&self, asker: IpAddr, mad: &[u8]) {
        const CM_SEND: [u8; 4] = [1, 0x07, 2, 0x03];
        const DREQ: [u8; 2] = [0, 0x15];
        const DREP: [u8; 2] = [0, 0x16];
        if mad[..4] != CM_SEND || mad[16..18] != DREQ {
            return;
        }
        // The reply has the request's transaction id, and its communication ids the other way round.
        let mut reply = [&CM_SEND, &[0; 4], &mad[8..16], &DREP, &[0; 6], &mad[28..32], &mad[24..28]].concat();
        reply.resize(MAD_LEN, 0);
        let body = Body::Send(Position::Only, Extra::None);
        let bytes = forge::packet(&Header::new(GSI, Qpn::GSI, Psn::default(), body), &reply);
        self.flushed
            .lock()
            .push(Frame { sender: Qpn::GSI, ..Frame::sealed(Route::new(self.ip, asker), bytes) });
    }
}

impl Qp {
    fn packet(&self, header: &Header, payload: &[u8]) -> Packet {
        let number = header.psn.since(self.first_psn);
        Packet { ack_request: header.ack_request, ..Packet::new(number, header.body, payload) }
    }
}

fn index(qpn: Qpn) -> usize {
    (qpn.get() - FIRST_QPN) as usize
}

/// Returns nothing for a frame that the link has damaged.
fn parse(frame: &Frame) -> Option<(Header, &[u8])> {
    icrc::check(&envelope(frame.route), 0, &frame.bytes)?;
    Header::parse(&frame.bytes).ok()
}
