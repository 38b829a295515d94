//! The rules that urxe must keep on the wire when its peer is another stack.
//!
//! The referee sees each of urxe's packets before the link can lose it, and each of the peer's as it arrives.
//! A broken rule therefore fails at once, and not only under the rare losses that would make it hurt.

use std::ops::Range;

use rxe_core::Operation;
use rxe_core::wire::{Aeth, Body, Nak, Syndrome};

use super::packet::{Number, Packet, Request, packets, part};

/// A request of either program.
struct Posted {
    numbers: Range<Number>,
    operation: Operation,
    len: usize,
    has_response: bool,
    is_fenced: bool,
}

/// One direction of a connection: a program's requests, and which of their PSNs have reached urxe's host. For
/// the plain QP's requests those are the request packets, and for urxe's the responses.
#[derive(Default)]
struct Requests {
    posted: Vec<Posted>,
    has_arrived: Vec<bool>,
    /// The first PSN that has not arrived.
    first_missing: Number,
}

impl Requests {
    fn post(&mut self, request: &Request, mtu: usize) {
        let (start, len) = (self.has_arrived.len() as Number, request.data.len());
        let numbers = start..start + packets(len, mtu);
        self.has_arrived.resize(numbers.end as usize, false);
        let (operation, has_response) = (request.operation.clone(), request.has_response());
        self.posted.push(Posted { numbers, operation, len, has_response, is_fenced: request.is_fenced });
    }

    fn note_arrival(&mut self, numbers: Range<Number>) {
        self.has_arrived[numbers.start as usize..numbers.end as usize].fill(true);
        while self.has_arrived.get(self.first_missing as usize) == Some(&true) {
            self.first_missing += 1;
        }
    }

    /// Returns the requests from the one that contains the PSN `number` on.
    fn from(&self, number: Number) -> &[Posted] {
        &self.posted[self.posted.partition_point(|posted| posted.numbers.end <= number)..]
    }

    fn with(&self, number: Number) -> Option<&Posted> {
        self.from(number).first().filter(|posted| posted.numbers.contains(&number))
    }
}

/// A request packet of urxe's that takes one of the peer's read slots.
struct Slot {
    numbers: Range<Number>,
    /// Where its latest repeat began.
    asked_from: Number,
}

pub struct Referee {
    mtu: usize,
    max_rd_atomic: usize,
    of_urxe: Requests,
    of_peer: Requests,
    /// The first PSN that urxe has never sent.
    unsent: Number,
    slots: Vec<Slot>,
    /// How many of urxe's request packets were repeats.
    pub repeats: u32,
}

impl Referee {
    pub fn new(mtu: usize, max_rd_atomic: usize) -> Self {
        Self {
            mtu,
            max_rd_atomic,
            of_urxe: Requests::default(),
            of_peer: Requests::default(),
            unsent: 0,
            slots: Vec::new(),
            repeats: 0,
        }
    }

    pub fn urxe_posts(&mut self, request: &Request) {
        self.of_urxe.post(request, self.mtu);
        // No response is missing for a SEND or WRITE.
        if !request.has_response() {
            let numbers = self.of_urxe.posted.last().unwrap().numbers.clone();
            self.of_urxe.note_arrival(numbers);
        }
    }

    pub fn peer_posts(&mut self, request: &Request) {
        self.of_peer.post(request, self.mtu);
    }

    pub fn reaches_urxe(&mut self, packet: &Packet) {
        match packet.body {
            Body::Ack(_) => {}
            body if body.is_response() => self.of_urxe.note_arrival(packet.numbers(self.mtu)),
            _ => self.of_peer.note_arrival(packet.numbers(self.mtu)),
        }
    }

    pub fn urxe_sends(&mut self, packet: &Packet) {
        let (body, len) = (packet.body, packet.payload.len());
        let lengths = match body {
            Body::Send(position, _) | Body::Write(position, ..) | Body::ReadResponse(position, _) => {
                let least = if position.ends() { usize::from(!position.starts()) } else { self.mtu };
                least..=self.mtu
            }
            Body::AtomicWrite(_) => 8..=8,
            _ => 0..=0,
        };
        assert!(lengths.contains(&len), "{body:?} has a payload of {len} bytes");
        if body.is_response() { self.check_answer(packet) } else { self.check_request(packet) }
    }

    fn check_answer(&self, &Packet { number, body, ref payload, .. }: &Packet) {
        let is_sequence_nak = matches!(body, Body::Ack(Aeth { syndrome: Syndrome::Nak(Nak::Sequence), .. }));
        let covered = number - Number::from(is_sequence_nak);
        assert!(
            covered < self.of_peer.first_missing,
            "{body:?} at {number} covers a packet that has not arrived"
        );
        let posted = self.of_peer.with(number);
        let fits = match (body, posted.map(|posted| (&posted.operation, posted))) {
            (Body::Ack(Aeth { syndrome: Syndrome::Ack, .. }), _) => {
                let has_response = posted.is_some_and(|posted| posted.has_response);
                assert!(
                    !has_response,
                    "an ACK carries PSN {number}, whose request has a response of its own"
                );
                true
            }
            (Body::Ack(Aeth { syndrome: Syndrome::Rnr(_), .. }), Some((operation, _))) => {
                matches!(operation, Operation::Send(_) | Operation::Write(_, Some(_)))
            }
            (Body::AtomicAck(..), Some((operation, _))) => matches!(operation, Operation::Atomic(..)),
            (Body::ReadResponse(_, _), Some((Operation::Atomic(..), _))) => false,
            (Body::ReadResponse(position, _), Some((_, Posted { numbers, len, has_response, .. }))) => {
                *has_response
                    && position.ends() == (number + 1 == numbers.end)
                    && (position.starts() || number > numbers.start)
                    && payload.len() == part(number - numbers.start, *len, self.mtu).len()
            }
            _ => is_sequence_nak,
        };
        assert!(fits, "{body:?} is no answer to PSN {number}");
    }

    fn check_request(&mut self, packet: &Packet) {
        let (numbers, body) = (packet.numbers(self.mtu), packet.body);
        let posted = self.of_urxe.with(numbers.start).filter(|posted| numbers.end <= posted.numbers.end);
        let posted = posted.unwrap_or_else(|| panic!("{body:?} at {numbers:?} is part of no one request"));
        assert!(numbers.start <= self.unsent, "PSN {} is skipped", self.unsent);
        let is_repeat = numbers.start < self.unsent;
        match (posted.has_response, is_repeat) {
            (true, true) => self.check_repeat(numbers.clone()),
            (true, false) => self.take_slot(numbers.clone()),
            (false, _) => {}
        }
        self.repeats += u32::from(is_repeat);
        self.unsent = self.unsent.max(numbers.end);
    }

    fn check_repeat(&mut self, Range { start, end }: Range<Number>) {
        let index = self.slots.partition_point(|slot| slot.numbers.end <= start);
        let Slot { numbers, asked_from } = &mut self.slots[index];
        assert!(
            end <= numbers.end,
            "a repeated READ of {start}..{end} goes beyond the first, of {numbers:?}"
        );
        assert!(
            start >= *asked_from,
            "a READ is repeated from PSN {start}, after a repeat from {asked_from}"
        );
        *asked_from = start;
    }

    /// The peer's read slots are a ring, so every slot from the oldest incomplete one on is in use. A program
    /// may give its peer fewer slots than its own `max_rd_atomic`, as long as it posts no more READs at a
    /// time than that.
    fn take_slot(&mut self, numbers: Range<Number>) {
        let (oldest, newest) = (self.of_urxe.first_missing, numbers.start);
        self.slots.push(Slot { numbers, asked_from: newest });
        let in_use = self.slots.len() - self.slots.partition_point(|slot| slot.numbers.end <= oldest);
        let is_held_back = |posted: &Posted| posted.is_fenced && posted.numbers.start > newest;
        let free_to_go = self.of_urxe.from(oldest).iter().take_while(|posted| !is_held_back(posted));
        let own = free_to_go.filter(|posted| posted.has_response).count().min(self.max_rd_atomic);
        assert!(in_use <= own, "{in_use} read slots are in use, where the program's own requests take {own}");
    }
}
