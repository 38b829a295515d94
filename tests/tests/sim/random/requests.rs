//! Making up work requests, and working out what each must do.

use fastrand::Rng;
use rxe_core::wire::GRH_LEN;
use rxe_core::{Atomic, Bind, CompletionKind, Flush, Lkey, Payload, Qpn, Target, WindowType};

use super::model::{Buffer, Life, Owner, Receiver, Request};
use super::world::{World, pick, trace};
use crate::rig::{IOVA, PD};
use crate::shared::fixture::*;

impl World {
    fn random_length(&self, index: usize, rng: &mut Rng) -> usize {
        let Setup { kind, mtu, .. } = self.ends[index].setup;
        let mtu = mtu.bytes() as usize;
        let len = match rng.u8(..4) {
            0 => rng.usize(..20),
            1 => mtu * rng.usize(1..4) + rng.usize(..3) - 1,
            _ => rng.usize(..=self.longest),
        };
        len.min(self.longest).min(if kind == QpType::Ud { 4096 } else { usize::MAX })
    }

    fn random_receiver(&self, index: usize, rng: &mut Rng) -> Receiver {
        let end = &self.ends[index];
        match end.setup.kind {
            QpType::XrcSend => Receiver::Queue(pick(rng, &self.ends[end.peer].queues)),
            QpType::Ud if rng.u8(..3) == 0 => Receiver::Group,
            QpType::Ud => {
                let datagram_ends =
                    (0..self.ends.len()).filter(|&end| self.ends[end].setup.kind == QpType::Ud);
                Receiver::End(pick(rng, &datagram_ends.collect::<Vec<_>>()))
            }
            _ => Receiver::End(end.peer),
        }
    }

    /// A signaled SEND.
    pub fn plain_request(&mut self, index: usize, shape: &mut Rng) -> Request {
        let len = self.random_length(index, shape);
        Request {
            operation: SEND,
            kind: CompletionKind::Send,
            flags: SendFlags::SIGNALED,
            to: self.random_receiver(index, shape),
            data: noise(self.rng.u64(..), len),
            place: 0..0,
            buffer: None,
            last_psn: Psn::default(),
            fate: Success,
            received_by: Vec::new(),
        }
    }

    /// Returns a request whose length, receiver and opcode are drawn from `shape`.
    pub fn random_request(&mut self, index: usize, mut shape: Rng) -> Request {
        let mut request = self.plain_request(index, &mut shape);
        request.flags = SendFlags::from_bits_truncate(self.rng.u32(..) & self.rng.u32(..));
        request.flags.set(SendFlags::SIGNALED, self.rng.u8(..3) > 0);
        let word = shape.bool().then(|| self.rng.u32(..));
        let kind = self.ends[index].setup.kind;
        match shape.u8(..if kind == QpType::Ud {
            4
        } else if kind == QpType::Uc {
            9
        } else {
            17
        }) {
            0..4 => request.operation = Operation::Send(word.map_or(Extra::None, Extra::Immediate)),
            4..8 => self.make_write(index, &mut request, word),
            8 => self.make_local(index, &mut request),
            9..12 => self.make_read(index, &mut request),
            12..16 => self.make_word_operation(index, &mut request),
            _ => {
                let peer = self.net.host(self.ends[self.ends[index].peer].host);
                request.operation = Operation::Send(Extra::Invalidate(peer.fast_region().rkey()));
            }
        }
        // A read that is repeated sees memory as it is by then, unless a fence holds later changes back.
        let is_in_the_way = |read: &Request| read.kind == CompletionKind::Read && read.overlaps(&request);
        if request.changes_arena() && self.ends[index].outstanding().iter().any(is_in_the_way) {
            request.flags |= SendFlags::FENCE;
        }
        request
    }

    /// Picks the request's place in the peer's arena.
    fn aim(&mut self, index: usize, request: &mut Request, alignment: usize) -> rxe_core::RemoteAddress {
        let (end, len) = (&self.ends[index], request.data.len());
        let last = end.shadow.len() - len;
        let anywhere = self.rng.usize(..=last);
        let start = pick(&mut self.rng, &[0, last, anywhere, anywhere]) / alignment * alignment;
        request.place = start..start + len;
        self.ends[end.peer].arena.remote(start as u64)
    }

    fn make_write(&mut self, index: usize, request: &mut Request, word: Option<u32>) {
        request.operation = Operation::Write(self.aim(index, request, 1), word);
        request.kind = CompletionKind::Write;
        if !self.ends[index].is_reliable() {
            // UC may repeat and reorder writes, so all that go to one place bring the same byte.
            request.data = request.place.clone().map(unreliable_byte).collect();
        }
    }

    fn make_read(&mut self, index: usize, request: &mut Request) {
        request.operation = Operation::Read(self.aim(index, request, 1));
        request.kind = CompletionKind::Read;
        request.data = self.ends[index].shadow[request.place.clone()].to_vec();
    }

    fn make_word_operation(&mut self, index: usize, request: &mut Request) {
        let (word, choice) = (self.rng.u64(..), self.rng.u8(..6));
        request.data = word.to_ne_bytes().to_vec();
        let remote = self.aim(index, request, 8);
        let old = &self.ends[index].shadow[request.place.clone()];
        let compare = u64::from_ne_bytes(old.try_into().unwrap()) ^ u64::from(choice == 0);
        let flush = Flush { length: 8, global: true, ..Flush::default() };
        let (swap, add) = (Atomic::CompareSwap { compare, swap: word }, Atomic::FetchAdd(word));
        (request.operation, request.kind, request.data) = match choice {
            0..2 => (Operation::Atomic(remote, swap), CompletionKind::CompareSwap, old.to_vec()),
            2..4 => (Operation::Atomic(remote, add), CompletionKind::FetchAdd, old.to_vec()),
            4 => {
                let bytes = word.to_ne_bytes();
                (Operation::AtomicWrite(remote, bytes), CompletionKind::AtomicWrite, bytes.to_vec())
            }
            _ => (Operation::Flush(remote, flush), CompletionKind::Flush, Vec::new()),
        };
    }

    fn make_local(&mut self, index: usize, request: &mut Request) {
        let end = &mut self.ends[index];
        let (region, is_valid) = &mut end.fast_region;
        request.data.clear();
        // A flushed request leaves the region as it was, which the model does not follow.
        (request.operation, request.kind) = if self.rng.bool() || end.is_excused {
            let rkey = self.net.host(end.host).adapter.keys().allocate_window(PD, WindowType::Two).next();
            let bind =
                Bind { rkey, region: end.arena.key, addr: IOVA, length: 8, access: Access::REMOTE_READ };
            (Operation::Bind(bind), CompletionKind::Bind)
        } else if *is_valid {
            (Operation::LocalInvalidate(region.rkey()), CompletionKind::LocalInvalidate)
        } else {
            (region.register(&end.arena, Access::REMOTE_READ), CompletionKind::Register)
        };
    }

    /// Makes a request wrong, if it is of a kind that can be.
    pub fn spoil(&mut self, index: usize, request: &mut Request) {
        let (end, len) = (&self.ends[index], request.data.len());
        match &mut request.operation {
            _ if len == 0 => {}
            Operation::Send(_) => request.fate = LocalProtectionError,
            Operation::Write(remote, None) | Operation::Read(remote) if end.is_reliable() => {
                request.fate = RemoteAccessError;
                match self.rng.u8(..3) {
                    0 => remote.rkey = remote.rkey.next(),
                    1 => remote.addr = IOVA - 1,
                    _ => remote.addr = IOVA + (end.shadow.len() - len) as u64 + 1,
                }
            }
            _ => {}
        }
    }

    fn target(&self, index: usize, to: Receiver) -> Target {
        let host = self.net.host(self.ends[index].host);
        match to {
            Receiver::Group => host.target(self.group, Qpn::MULTICAST, QKEY),
            Receiver::End(to) if self.ends[index].setup.kind == QpType::Ud => {
                host.target(self.net.host(self.ends[to].host).ip, self.ends[to].qpn, QKEY)
            }
            Receiver::End(_) => Target::Peer,
            Receiver::Queue(queue) => match self.queues[queue].owner {
                Owner::Xrc(_, number) => Target::Srq(number),
                _ => unreachable!("only XRC names a queue"),
            },
        }
    }

    /// Returns false if the queue is full.
    pub fn post_send(&mut self, index: usize, mut request: Request, gathers: bool) -> bool {
        let (target, end) = (self.target(index, request.to), &self.ends[index]);
        let buffer = Buffer::new(self.net.host(end.host), request.data.len(), &mut self.rng);
        let carries_data = matches!(request.operation, Operation::Send(_) | Operation::Write(..));
        if carries_data {
            buffer.fill(&request.data);
        }
        let mut sges = buffer.sges();
        if request.fate == LocalProtectionError {
            sges.iter_mut().rfind(|sge| sge.length > 0).unwrap().lkey = Lkey(0);
        }
        let may_inline = carries_data && request.data.len() <= 300 && request.fate == Success;
        let payload =
            if may_inline && self.rng.bool() { Payload::Inline(&request.data) } else { Payload::Sges(&sges) };
        let (wr_id, operation, flags) = (end.requests.len() as u64, request.operation.clone(), request.flags);
        let (qp, wr) = (end.qp.as_ref().unwrap(), SendWr { wr_id, operation, payload, flags, target });
        trace!(
            self,
            "end {index} posts {wr_id}: {:?} of {}, {flags:?}",
            request.operation,
            request.data.len()
        );
        let posted = if gathers || self.rng.u8(..3) == 0 { qp.gather(wr) } else { qp.post_send(wr) };

        let (depth, room) = (end.setup.depth as usize, self.cqs[end.send_cq].capacity as usize);
        if posted.is_err() {
            assert_eq!(errno(posted), libc::ENOMEM);
            assert!(end.outstanding().len() >= depth, "end {index} is refused a post while it has room");
            return false;
        }
        assert!(end.owed() < depth + room, "a full CQ does not push back on end {index}");
        request.buffer = Some(buffer);
        self.note_posted(index, request);
        true
    }

    fn note_posted(&mut self, index: usize, mut request: Request) {
        if request.fate != Success {
            self.excuse(index);
        }
        let end = &mut self.ends[index];
        let packets = request.data.len().div_ceil(end.setup.mtu.bytes() as usize).max(1) as u32;
        let place = &mut end.shadow[request.place.clone()];
        match request.operation {
            Operation::Write(..) | Operation::AtomicWrite(..) => place.copy_from_slice(&request.data),
            Operation::Atomic(_, atomic) => {
                let new = match (atomic, u64::from_ne_bytes(place.try_into().unwrap())) {
                    (Atomic::FetchAdd(addend), old) => old.wrapping_add(addend),
                    (Atomic::CompareSwap { compare, swap }, old) => [old, swap][usize::from(old == compare)],
                    (other, _) => unreachable!("{other:?} is never drawn"),
                };
                place.copy_from_slice(&new.to_ne_bytes());
            }
            Operation::Register(..) | Operation::LocalInvalidate(_) => end.fast_region.1 ^= true,
            _ => {}
        }
        if !matches!(
            request.operation,
            Operation::Bind(_) | Operation::Register(..) | Operation::LocalInvalidate(_)
        ) {
            request.last_psn = end.next_psn + (packets - 1);
            end.next_psn = request.last_psn + 1;
        }
        if end.is_poisoned {
            request.fate = Flushed;
        }
        end.is_poisoned = request.fate != Success;
        end.requests.push(request);
    }

    /// Returns false if the queue is full.
    pub fn post_receive(&mut self, index: usize) -> bool {
        let queue = &mut self.queues[index];
        if queue.users.iter().all(|user| self.ends[user.end].life == Life::Gone) && queue.srq().is_none() {
            return false;
        }
        self.last_wr_id += 1;
        let buffer = Buffer::new(self.net.host(queue.host), GRH_LEN + self.longest, &mut self.rng);
        let wr = RecvWr { wr_id: RECEIVE | self.last_wr_id, sges: &buffer.sges() };
        let posted = match &queue.owner {
            Owner::End(end) => self.ends[*end].qp.as_ref().unwrap().post_recv(wr),
            Owner::Srq(srq) | Owner::Xrc(srq, _) => srq.post(wr),
        };
        if posted.is_err() {
            assert_eq!(errno(posted), libc::ENOMEM);
            assert!(queue.posted.len() >= queue.depth, "queue {index} is refused a post while it has room");
            return false;
        }
        let room: usize = queue.users.iter().map(|user| self.cqs[user.cq].capacity as usize).sum();
        let is_bounded = queue.has_lost_some || queue.posted.len() < queue.depth + room;
        assert!(is_bounded, "a full CQ does not push back on queue {index}");
        queue.posted.push_back((wr.wr_id, buffer));
        queue.ever_posted += 1;
        trace!(self, "queue {index} gets receive {}", wr.wr_id);
        true
    }
}

/// Set in the `wr_id` of every receive.
pub const RECEIVE: u64 = 1 << 20;

pub fn unreliable_byte(offset: usize) -> u8 {
    (offset % 251) as u8
}
