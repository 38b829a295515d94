//! The plain stack's requester and completer: a fixed window, one timer and go-back-N.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use rxe_core::wire::{Aeth, Body, Nak, Position, Reth, Syndrome};
use rxe_core::{Extra, Instant, Operation, RemoteAddress};

use super::Habits;
use super::packet::{Number, Packet, Request, packets, part};

/// The most PSNs in flight and, below, the most packets between two requests for an ACK. Both values are
/// kernel rxe's.
const WINDOW: Number = 128;
const PACKETS_PER_ACK: Number = 64;

struct Posted {
    request: Request,
    numbers: Range<Number>,
}

pub struct Requester {
    habits: Habits,
    mtu: usize,
    max_rd_atomic: usize,
    queue: VecDeque<Posted>,
    /// The oldest PSN that has no answer, the next to send, the first never sent, and the first of the next post.
    unacked: Number,
    next: Number,
    unsent: Number,
    end: Number,
    timer: Timer,
    /// A requester goes back once for each loss. If that does not help, only the timer does.
    has_gone_back: bool,
    /// True if an old ACK has come since the latest response of a READ that is under way.
    has_lost_place: bool,
    /// The buffers of the requests that have completed.
    pub completed: VecDeque<Vec<u8>>,
    pub timeouts: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Timer {
    Stopped,
    Retransmit(Instant),
    Rnr(Instant),
}

impl Requester {
    pub fn new(habits: Habits, mtu: usize, max_rd_atomic: usize) -> Self {
        Self {
            habits,
            mtu,
            max_rd_atomic,
            queue: VecDeque::new(),
            unacked: 0,
            next: 0,
            unsent: 0,
            end: 0,
            timer: Timer::Stopped,
            has_gone_back: false,
            has_lost_place: false,
            completed: VecDeque::new(),
            timeouts: 0,
        }
    }

    pub fn post(&mut self, request: Request) {
        let numbers = self.end..self.end + packets(request.data.len(), self.mtu);
        self.end = numbers.end;
        self.queue.push_back(Posted { request, numbers });
    }

    pub fn deadline(&self) -> Instant {
        match self.timer {
            Timer::Stopped => Instant::NEVER,
            Timer::Retransmit(at) | Timer::Rnr(at) => at,
        }
    }

    /// Acts on the timer, and returns all the packets that may leave now.
    pub fn transmit(&mut self, now: Instant) -> Vec<Packet> {
        if self.deadline() <= now {
            self.timeouts += u32::from(matches!(self.timer, Timer::Retransmit(_)));
            (self.timer, self.next, self.has_gone_back) = (Timer::Stopped, self.unacked, false);
        }
        let mut burst = Vec::new();
        while let Some(posted) = self.ready() {
            let packet = self.packet(posted);
            self.next = packet.numbers(self.mtu).end;
            burst.push(packet);
        }
        if let Some(last) = burst.last_mut() {
            last.ack_request = true;
        }
        self.unsent = self.unsent.max(self.next);
        if self.timer == Timer::Stopped && self.unacked < self.next {
            self.timer = Timer::Retransmit(now + self.habits.timeout);
        }
        burst
    }

    /// Returns the request that has the next PSN, unless it has to wait.
    fn ready(&self) -> Option<&Posted> {
        let index = self.queue.partition_point(|posted| posted.numbers.end <= self.next);
        let posted = self.queue.get(index)?;
        let awaited = self.queue.range(..index).filter(|earlier| earlier.request.has_response()).count();
        let must_wait = matches!(self.timer, Timer::Rnr(_))
            || self.next - self.unacked >= WINDOW
            || posted.request.is_fenced && awaited > 0
            || posted.request.has_response() && awaited >= self.max_rd_atomic;
        (!must_wait).then_some(posted)
    }

    fn packet(&self, Posted { request, numbers }: &Posted) -> Packet {
        let (index, len) = (self.next - numbers.start, request.data.len());
        let (bytes, is_last) = (part(index, len, self.mtu), self.next + 1 == numbers.end);
        let position = Position::new(index == 0, is_last);
        let rest = |remote: RemoteAddress| Reth {
            remote: remote.offset(bytes.start as u64),
            length: (len - bytes.start) as u32,
        };
        let data = &request.data[bytes.clone()];
        let (body, payload): (_, &[u8]) = match &request.operation {
            &Operation::Send(extra) => {
                (Body::Send(position, if is_last { extra } else { Extra::None }), data)
            }
            &Operation::Write(remote, word) => {
                (Body::Write(position, (index == 0).then(|| rest(remote)), word.filter(|_| is_last)), data)
            }
            &Operation::Read(remote) => (Body::ReadRequest(rest(remote)), &[]),
            &Operation::Atomic(remote, atomic) => (Body::Atomic(remote, atomic), &[]),
            Operation::AtomicWrite(remote, word) => {
                (Body::AtomicWrite(Reth { remote: *remote, length: 8 }), word)
            }
            &Operation::Flush(remote, flush) => (Body::Flush(remote, flush), &[]),
            other => unreachable!("the plain stack has no {other:?}"),
        };
        let ack_request =
            is_last && self.habits.asks_for_each_message || (self.next + 1) % PACKETS_PER_ACK == 0;
        Packet { ack_request, ..Packet::new(self.next, body, payload) }
    }

    pub fn receive(&mut self, answer: &Packet, now: Instant) {
        let number = answer.number;
        let is_ack = matches!(answer.body, Body::Ack(Aeth { syndrome: Syndrome::Ack, .. }));
        if !(self.unacked..self.unsent).contains(&number) {
            self.has_lost_place |= is_ack && self.habits.loses_place_in_read && self.is_in_read();
            return;
        }
        // An answer acknowledges the SENDs and WRITEs before it. Beyond a missing response it is an implied NAK.
        while self.unacked < number {
            let Posted { request, numbers } = &self.queue[0];
            // Kernel rxe completes any request whose last PSN an ACK carries, a READ too.
            if request.has_response() && !(is_ack && number + 1 == numbers.end) {
                return self.go_back();
            }
            self.advance(number.min(numbers.end));
        }
        let Posted { request, numbers } = &mut self.queue[0];
        match answer.body {
            Body::Ack(Aeth { syndrome: Syndrome::Ack, .. }) => self.advance(number + 1),
            Body::Ack(Aeth { syndrome: Syndrome::Nak(Nak::Sequence), .. }) => self.go_back(),
            Body::Ack(Aeth { syndrome: Syndrome::Rnr(code), .. }) => {
                // Each second code doubles the time, from 10 µs. This rounds the others up.
                self.timer = Timer::Rnr(now + Duration::from_micros(10 << code.div_ceil(2)));
            }
            Body::ReadResponse(position, _) if self.has_lost_place && !position.starts() => {
                let end = numbers.end;
                self.advance(end);
            }
            Body::ReadResponse(..) => {
                let bytes = part(number - numbers.start, request.data.len(), self.mtu);
                request.data[bytes].copy_from_slice(&answer.payload);
                self.advance(number + 1);
            }
            Body::AtomicAck(_, original) => {
                request.data.copy_from_slice(&original.to_ne_bytes());
                self.advance(number + 1);
            }
            other => unreachable!("the referee has let {other:?} pass"),
        }
    }

    fn is_in_read(&self) -> bool {
        let oldest = self.queue.front();
        oldest.is_some_and(|oldest| oldest.request.has_response() && oldest.numbers.start < self.unacked)
    }

    /// Reaching the end of a request completes it, whether or not its responses have brought any data.
    fn advance(&mut self, unacked: Number) {
        (self.unacked, self.next) = (unacked, self.next.max(unacked));
        (self.has_gone_back, self.has_lost_place) = (false, false);
        if let Timer::Retransmit(_) = self.timer {
            self.timer = Timer::Stopped;
        }
        if let Some(posted) = self.queue.pop_front_if(|oldest| oldest.numbers.end == unacked) {
            self.completed.push_back(posted.request.data);
        }
    }

    fn go_back(&mut self) {
        if !std::mem::replace(&mut self.has_gone_back, true) {
            self.next = self.unacked;
        }
    }
}
