//! The plain stack's responder. It keeps no early packet, and answers a repeat only from its ring of read slots.

use std::collections::VecDeque;
use std::ops::Range;

use rxe_core::wire::{Aeth, Body, Nak, Position, Reth, Syndrome};
use rxe_core::{Atomic, Extra, RemoteAddress, Rkey};

use super::Habits;
use super::packet::{Number, Packet, packets, part};

/// The first byte of each QP's memory.
pub const MEMORY: RemoteAddress = RemoteAddress { addr: 0x5000_0000, rkey: Rkey(0x4321) };
/// The RNR timer code for 640 µs.
const RNR_TIMER: u8 = 12;

/// What a receive completes with.
#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    Send(Vec<u8>, Extra),
    /// The length of a WRITE, and its immediate data.
    Write(usize, u32),
}

/// A message of which only the first packets have come.
enum Partial {
    Send(Vec<u8>),
    Write { whole: Range<usize>, next: usize },
}

/// What is kept of a request that has a response of its own.
struct Slot {
    numbers: Range<Number>,
    answer: Answer,
}

enum Answer {
    /// The part of the READ that may still be asked for again.
    Read(Range<usize>),
    Atomic(u64),
    Empty,
}

pub struct Responder {
    habits: Habits,
    mtu: usize,
    expected: Number,
    /// The last SEND or WRITE packet that was executed.
    last_placed: Number,
    has_sent_nak: bool,
    msn: u32,
    partial: Option<Partial>,
    slots: VecDeque<Slot>,
    max_dest_rd_atomic: usize,
    pub memory: Vec<u8>,
    /// How many receives are posted.
    pub receives: usize,
    pub received: VecDeque<Message>,
}

impl Responder {
    pub fn new(habits: Habits, mtu: usize, max_dest_rd_atomic: usize, memory: Vec<u8>) -> Self {
        Self {
            habits,
            mtu,
            expected: 0,
            last_placed: -1,
            has_sent_nak: false,
            msn: 0,
            partial: None,
            slots: VecDeque::new(),
            max_dest_rd_atomic,
            memory,
            receives: 0,
            received: VecDeque::new(),
        }
    }

    /// Returns the answers to a request.
    pub fn receive(&mut self, request: &Packet) -> Vec<Packet> {
        if request.number < self.expected {
            self.answer_duplicate(request)
        } else if request.number == self.expected {
            self.execute(request)
        } else if std::mem::replace(&mut self.has_sent_nak, true) {
            Vec::new()
        } else {
            self.acknowledge(self.expected, Syndrome::Nak(Nak::Sequence))
        }
    }

    fn execute(&mut self, request: &Packet) -> Vec<Packet> {
        let (starts, needs_receive) = match request.body {
            Body::Send(position, _) => (position.starts(), position.starts()),
            Body::Write(position, _, word) => (position.starts(), word.is_some()),
            _ => (true, false),
        };
        assert_eq!(starts, self.partial.is_none(), "{:?} breaks the sequence of opcodes", request.body);
        if needs_receive && self.receives == 0 {
            self.has_sent_nak = !self.habits.naks_after_rnr;
            return self.acknowledge(request.number, Syndrome::Rnr(RNR_TIMER));
        }
        let numbers = request.numbers(self.mtu);
        (self.expected, self.has_sent_nak) = (numbers.end, false);
        self.receives -= usize::from(needs_receive);
        let answer = match request.body {
            Body::ReadRequest(reth) => Answer::Read(self.locate(reth)),
            Body::Atomic(remote, atomic) => Answer::Atomic(self.update(remote, atomic)),
            Body::AtomicWrite(reth) => {
                let place = self.locate(reth);
                self.memory[place].copy_from_slice(&request.payload);
                Answer::Empty
            }
            Body::Flush(..) => Answer::Empty,
            _ => {
                self.place(request);
                return self.acknowledge_if_asked(request, request.number);
            }
        };
        self.msn += 1;
        let answers = self.respond(request.number, &answer, true);
        if self.slots.len() == self.max_dest_rd_atomic {
            self.slots.pop_front();
        }
        self.slots.push_back(Slot { numbers, answer });
        answers
    }

    /// Takes a packet of a SEND or WRITE.
    fn place(&mut self, Packet { number, body, payload, .. }: &Packet) {
        let begun = self.partial.take().unwrap_or_else(|| match *body {
            Body::Write(_, Some(reth), _) => {
                let whole = self.locate(reth);
                Partial::Write { next: whole.start, whole }
            }
            _ => Partial::Send(Vec::new()),
        });
        match (*body, begun) {
            (Body::Send(position, extra), Partial::Send(mut data)) => {
                data.extend(payload);
                match position.ends() {
                    true => self.received.push_back(Message::Send(data, extra)),
                    false => self.partial = Some(Partial::Send(data)),
                }
            }
            (Body::Write(position, _, word), Partial::Write { whole, next }) => {
                let end = next + payload.len();
                let fits = if position.ends() { end == whole.end } else { end < whole.end };
                assert!(fits, "a WRITE's packets do not add up to its length");
                self.memory[next..end].copy_from_slice(payload);
                self.received.extend(word.map(|word| Message::Write(whole.len(), word)));
                self.partial = (!position.ends()).then_some(Partial::Write { whole, next: end });
            }
            _ => panic!("{body:?} continues a message of another kind"),
        }
        self.last_placed = *number;
        self.msn += u32::from(self.partial.is_none());
    }

    fn update(&mut self, remote: RemoteAddress, atomic: Atomic) -> u64 {
        let place = self.locate(Reth { remote, length: 8 });
        let old = u64::from_ne_bytes(self.memory[place.clone()].try_into().unwrap());
        let new = match atomic {
            Atomic::FetchAdd(addend) => old.wrapping_add(addend),
            Atomic::CompareSwap { compare, swap } if compare == old => swap,
            _ => old,
        };
        self.memory[place].copy_from_slice(&new.to_ne_bytes());
        old
    }

    /// Returns the memory that a RETH names. The key and address of an empty range are not checked.
    fn locate(&self, reth @ Reth { remote, length }: Reth) -> Range<usize> {
        if length == 0 {
            return 0..0;
        }
        let start = remote.addr.checked_sub(MEMORY.addr).filter(|_| remote.rkey == MEMORY.rkey);
        let place = start.map(|start| start as usize..start as usize + length as usize);
        place
            .filter(|place| place.end <= self.memory.len())
            .unwrap_or_else(|| panic!("{reth:?} names no memory"))
    }

    fn answer_duplicate(&mut self, request: &Packet) -> Vec<Packet> {
        if let Body::Send(..) | Body::Write(..) = request.body {
            let number = if self.habits.acks_latest_psn { self.expected - 1 } else { self.last_placed };
            return self.acknowledge_if_asked(request, number);
        }
        // A request whose slot has been used again is dropped in silence.
        let Some(index) = self.slots.iter().position(|slot| slot.numbers.contains(&request.number)) else {
            return Vec::new();
        };
        let Body::ReadRequest(reth) = request.body else {
            return self.respond(request.number, &self.slots[index].answer, true);
        };
        let asked = self.locate(reth);
        let Slot { numbers, answer } = &mut self.slots[index];
        let starts = request.number == numbers.start || self.habits.restarts_responses;
        match answer {
            // What lies before the offset of a repeat is forgotten, and a READ that asks for it is dropped.
            Answer::Read(left) if left.start <= asked.start && asked.end <= left.end => {
                left.start = asked.start;
                self.respond(request.number, &Answer::Read(asked), starts)
            }
            _ => Vec::new(),
        }
    }

    fn respond(&self, first: Number, answer: &Answer, starts: bool) -> Vec<Packet> {
        let aeth = Aeth::new(Syndrome::Ack, self.msn);
        let data = match answer {
            Answer::Read(place) => &self.memory[place.clone()],
            Answer::Empty => &[],
            &Answer::Atomic(original) => {
                return vec![Packet::new(first, Body::AtomicAck(aeth, original), &[])];
            }
        };
        let count = packets(data.len(), self.mtu);
        let response = |index| {
            let position = Position::new(starts && index == 0, index + 1 == count);
            let body = Body::ReadResponse(position, (position != Position::Middle).then_some(aeth));
            Packet::new(first + index, body, &data[part(index, data.len(), self.mtu)])
        };
        (0..count).map(response).collect()
    }

    fn acknowledge_if_asked(&self, request: &Packet, number: Number) -> Vec<Packet> {
        if request.ack_request { self.acknowledge(number, Syndrome::Ack) } else { Vec::new() }
    }

    fn acknowledge(&self, number: Number, syndrome: Syndrome) -> Vec<Packet> {
        vec![Packet::new(number, Body::Ack(Aeth::new(syndrome, self.msn)), &[])]
    }
}
