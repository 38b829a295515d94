//! A connection between urxe and the plain host, with a random program at each end and all their data checked.

use std::collections::VecDeque;
use std::ops::Range;

use fastrand::Rng;
use rxe_core::{Atomic, CompletionKind, Flush};

use super::model::Buffer;
use super::world::pick;
use crate::plain::{Message, PlainHost, PlainQp, Request};
use crate::shared::fixture::*;

/// Each program ends with a signaled SEND of these bytes.
const LAST_MESSAGE: &[u8] = b"the last message";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Side {
    Urxe,
    Plain,
}

/// A request that has not completed.
struct Pending {
    request: Request,
    /// The part of the other side's memory that it touches.
    place: Range<usize>,
    /// The bytes that a READ or an atomic must bring back.
    result: Option<Vec<u8>>,
    /// At urxe's end, the request's own memory.
    buffer: Option<Buffer>,
}

impl Pending {
    fn changes_memory(&self) -> bool {
        matches!(
            self.request.operation,
            Operation::Write(..) | Operation::Atomic(..) | Operation::AtomicWrite(..)
        )
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.place.start < other.place.end && other.place.start < self.place.end
    }
}

/// What one side's program has posted, and so what must come of it.
#[derive(Default)]
struct Program {
    pending: VecDeque<Pending>,
    completed: u64,
    /// The messages that the other side has yet to receive.
    undelivered: VecDeque<Message>,
    /// What the other side's memory holds once all requests are done.
    shadow: Vec<u8>,
    /// How many of this program's receives have not completed.
    receives: usize,
    has_posted_last: bool,
}

pub struct Mixed {
    rng: Rng,
    end: End,
    plain: PlainQp,
    /// By `Side`.
    programs: [Program; 2],
    receive_buffers: VecDeque<Buffer>,
    /// The length of the longest message.
    longest: usize,
    /// The plain QP's read slots. They may be fewer than urxe's `max_rd_atomic`, and the program on urxe then
    /// keeps within them.
    read_slots: usize,
}

impl Mixed {
    pub fn new(net: &Net, host: usize, plain: &PlainHost, longest: usize, mut rng: Rng) -> Self {
        let setup = Setup {
            depth: pick(&mut rng, &[1, 2, 5, 16, 40]),
            memory: 2 * longest,
            mtu: Mtu::from_code(pick(&mut rng, &[1, 1, 2, 3, 3, 5])).unwrap(),
            psn: if rng.bool() { rng.u32(..1 << 24) } else { (1 << 24) - rng.u32(1..40) },
            timeout: pick(&mut rng, &[0, 15]),
            rd_atomic: pick(&mut rng, &[1, 2, 16, 16]),
            ..RC
        };
        let read_slots =
            pick(&mut rng, &[1, 3, setup.rd_atomic, setup.rd_atomic]).min(setup.rd_atomic).into();
        let (mut end, memory) = (End::new(net, host, setup), noise(rng.u64(..), setup.memory));
        end.memory.write(0, &memory);
        let plain = plain.connect(&mut end, read_slots);
        let programs = [(); 2].map(|()| Program { shadow: memory.clone(), ..Program::default() });
        Self { rng, end, plain, programs, receive_buffers: VecDeque::new(), longest, read_slots }
    }

    /// One of the programs posts or polls.
    pub fn act(&mut self) {
        let side = pick(&mut self.rng, &[Side::Urxe, Side::Plain]);
        match self.rng.u8(..8) {
            0..4 => {
                for _ in 0..pick(&mut self.rng, &[1, 1, 2, 6]) {
                    let pending = self.random_request(side);
                    self.post(side, pending);
                }
            }
            4 => (0..3).for_each(|_| self.post_receive(side)),
            _ => self.poll(),
        }
    }

    /// Lets both programs work towards their end. Returns true once all is done and has been checked.
    pub fn finish(&mut self) -> bool {
        self.poll();
        for side in [Side::Urxe, Side::Plain] {
            (self.programs[side as usize].receives..4).for_each(|_| self.post_receive(side));
            if !self.programs[side as usize].has_posted_last {
                let request = Request { operation: SEND, data: LAST_MESSAGE.to_vec(), is_fenced: false };
                let last = Pending { request, place: 0..0, result: None, buffer: None };
                self.programs[side as usize].has_posted_last = self.post(side, last);
            }
        }
        let is_done = |it: &Program| it.has_posted_last && it.pending.is_empty() && it.undelivered.is_empty();
        if !self.programs.iter().all(is_done) {
            return false;
        }
        for side in [Side::Urxe, Side::Plain] {
            let shadow = &self.programs[side as usize].shadow;
            assert!(
                self.written_by(side, 0..shadow.len()) == *shadow,
                "the memory is not what {side:?} made it"
            );
        }
        true
    }

    /// The plain requester's timer runs out only if urxe leaves a request unanswered, or the link loses something.
    pub fn timeouts(&self) -> u32 {
        self.plain.timeouts()
    }

    /// The bytes at `place` in the memory that `side` writes to.
    fn written_by(&self, side: Side, place: Range<usize>) -> Vec<u8> {
        match side {
            Side::Urxe => self.plain.read(place.start, place.len()),
            Side::Plain => self.end.memory.read(place.start, place.len()),
        }
    }
}

/// Posting.
impl Mixed {
    fn random_request(&mut self, side: Side) -> Pending {
        let (rng, mtu) = (&mut self.rng, self.end.setup.mtu.bytes() as usize);
        let (choice, word, immediate) = (rng.u8(..16), rng.u64(..), rng.bool().then(|| rng.u32(..)));
        let lengths =
            [rng.usize(..20), mtu * rng.usize(1..4) + rng.usize(..3) - 1, rng.usize(..=self.longest)];
        let len = if choice < 12 { pick(rng, &lengths).min(self.longest) } else { 8 };
        let program = &self.programs[side as usize];
        let alignment = if choice < 12 { pick(rng, &[1, 8]) } else { 8 };
        let start = rng.usize(..=program.shadow.len() - len) / alignment * alignment;
        let (place, old) = (start..start + len, &program.shadow[start..start + len]);
        let remote = match side {
            Side::Urxe => self.plain.remote(start as u64),
            Side::Plain => self.end.memory.remote(start as u64),
        };
        let operation = match choice {
            0..3 => Operation::Send(immediate.map_or(Extra::None, Extra::Immediate)),
            3..7 => Operation::Write(remote, immediate.filter(|_| choice == 3)),
            7..12 => Operation::Read(remote),
            12 => Operation::Atomic(remote, Atomic::FetchAdd(word)),
            13 => {
                let compare = u64::from_ne_bytes(old.try_into().unwrap()) ^ word & 1;
                Operation::Atomic(remote, Atomic::CompareSwap { compare, swap: word })
            }
            14 => Operation::AtomicWrite(remote, word.to_ne_bytes()),
            _ => Operation::Flush(remote, Flush { length: 8, global: true, ..Flush::default() }),
        };
        let result = matches!(operation, Operation::Read(_) | Operation::Atomic(..)).then(|| old.to_vec());
        let data = if choice < 14 { noise(word, len) } else { Vec::new() };
        let request = Request { operation, data, is_fenced: rng.u8(..16) == 0 };
        let mut pending = Pending { request, place, result, buffer: None };
        // A READ that is repeated sees memory as it is by then, unless a fence holds later changes back.
        let is_in_the_way =
            |read: &Pending| matches!(read.request.operation, Operation::Read(_)) && read.overlaps(&pending);
        pending.request.is_fenced |= pending.changes_memory() && program.pending.iter().any(is_in_the_way);
        pending
    }

    /// Returns whether there was room.
    fn post(&mut self, side: Side, mut pending: Pending) -> bool {
        if !self.has_room(side, &pending.request) {
            return false;
        }
        match side {
            Side::Urxe => pending.buffer = Some(self.post_on_urxe(&pending.request)),
            Side::Plain => self.plain.post_send(pending.request.clone()),
        }
        let (program, data) = (&mut self.programs[side as usize], &pending.request.data);
        let place = &mut program.shadow[pending.place.clone()];
        match pending.request.operation {
            Operation::Send(extra) => program.undelivered.push_back(Message::Send(data.clone(), extra)),
            Operation::Write(_, immediate) => {
                place.copy_from_slice(data);
                program.undelivered.extend(immediate.map(|word| Message::Write(data.len(), word)));
            }
            Operation::AtomicWrite(_, word) => place.copy_from_slice(&word),
            Operation::Atomic(_, atomic) => {
                let new = atomic.apply(u64::from_ne_bytes(place.try_into().unwrap()));
                place.copy_from_slice(&new.to_ne_bytes());
            }
            _ => {}
        }
        program.pending.push_back(pending);
        true
    }

    fn has_room(&self, side: Side, request: &Request) -> bool {
        let (pending, setup) = (&self.programs[side as usize].pending, self.end.setup);
        let counts_slots = side == Side::Urxe && self.read_slots < setup.rd_atomic.into();
        let slots_taken = pending.iter().filter(|pending| pending.request.has_response()).count();
        pending.len() < setup.depth as usize
            && !(counts_slots && request.has_response() && slots_taken == self.read_slots)
    }

    fn post_on_urxe(&mut self, request: &Request) -> Buffer {
        let program = &self.programs[Side::Urxe as usize];
        let buffer = Buffer::new(&self.end.host, request.data.len(), &mut self.rng);
        if !request.has_response() {
            buffer.fill(&request.data);
        }
        // The program needs a completion before it can post again, or end.
        let is_last =
            request.data == LAST_MESSAGE || program.pending.len() + 1 == self.end.setup.depth as usize;
        let mut flags = SendFlags::empty();
        flags.set(SendFlags::SIGNALED, is_last || self.rng.bool());
        flags.set(SendFlags::FENCE, request.is_fenced);
        let (wr_id, sges) = (program.completed + program.pending.len() as u64, buffer.sges());
        let wr = SendWr { flags, ..SendWr::new(wr_id, request.operation.clone(), &sges) };
        self.plain.expect(request);
        if self.rng.bool() { self.end.qp.gather(wr) } else { self.end.qp.post_send(wr) }.unwrap();
        buffer
    }

    fn post_receive(&mut self, side: Side) {
        if self.programs[side as usize].receives == self.end.setup.depth as usize {
            return;
        }
        self.programs[side as usize].receives += 1;
        if side == Side::Plain {
            return self.plain.post_receive();
        }
        let buffer = Buffer::new(&self.end.host, self.longest, &mut self.rng);
        self.end.qp.post_recv(RecvWr { wr_id: 0, sges: &buffer.sges() }).unwrap();
        self.receive_buffers.push_back(buffer);
    }
}

/// Polling.
impl Mixed {
    fn poll(&mut self) {
        for Completion { wr_id, status, .. } in poll(&self.end.send_cq, usize::MAX) {
            assert_eq!(status, Success, "request {wr_id} to the plain host fails");
            let completed = self.programs[Side::Urxe as usize].completed;
            assert!(wr_id >= completed, "request {wr_id} to the plain host completes twice");
            for _ in completed..=wr_id {
                self.complete(Side::Urxe, |oldest| {
                    oldest.buffer.as_ref().unwrap().landed(oldest.place.len())
                });
            }
        }
        while let Some(buffer) = self.plain.poll_send() {
            self.complete(Side::Plain, |_| buffer);
        }
        for Completion { status, kind, byte_len, extra, .. } in poll(&self.end.recv_cq, usize::MAX) {
            assert_eq!(status, Success, "a receive from the plain host fails");
            let (buffer, len) = (self.receive_buffers.pop_front().unwrap(), byte_len as usize);
            let message = match (kind, extra) {
                (CompletionKind::ReceiveWrite, Extra::Immediate(word)) => Message::Write(len, word),
                _ => Message::Send(buffer.landed(len), extra),
            };
            self.deliver(Side::Plain, Side::Urxe, &message);
        }
        while let Some(message) = self.plain.poll_receive() {
            self.deliver(Side::Urxe, Side::Plain, &message);
        }
    }

    /// The oldest request of `side` has completed. `landed` returns the bytes in its buffer.
    fn complete(&mut self, side: Side, landed: impl FnOnce(&Pending) -> Vec<u8>) {
        let program = &mut self.programs[side as usize];
        let (number, oldest) =
            (program.completed, program.pending.pop_front().expect("a request that nobody made"));
        program.completed += 1;
        if let Some(result) = &oldest.result {
            assert!(landed(&oldest) == *result, "request {number} of {side:?} brings back the wrong bytes");
        }
        let is_overwritten =
            program.pending.iter().any(|later| later.changes_memory() && later.overlaps(&oldest));
        if oldest.changes_memory() && !is_overwritten {
            let expected = program.shadow[oldest.place.clone()].to_vec();
            let is_there = self.written_by(side, oldest.place) == expected;
            assert!(is_there, "request {number} of {side:?} completes, and its bytes are not there");
        }
    }

    fn deliver(&mut self, sender: Side, receiver: Side, message: &Message) {
        self.programs[receiver as usize].receives -= 1;
        let next = self.programs[sender as usize].undelivered.pop_front();
        assert!(next.as_ref() == Some(message), "{receiver:?} does not get the next message of {sender:?}");
    }
}
