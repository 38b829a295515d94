//! Checking each completion and event against the model.

use rxe_core::CompletionKind;
use rxe_core::wire::{Aeth, Body, GRH_LEN, Syndrome, route_of_grh};

use super::model::{Life, Receiver, Request};
use super::requests::RECEIVE;
use super::world::{World, trace};
use crate::shared::fixture::*;

impl World {
    /// Polls and checks up to `most` completions, and counts them.
    pub fn poll(&mut self, index: usize, most: usize) -> usize {
        self.read_record();
        let completions = poll(&self.cqs[index].cq, most);
        for completion in &completions {
            let end = self.end_with(self.cqs[index].host, completion.qpn).expect("a completion names no QP");
            trace!(self, "CQ {index} gives end {end} {completion:?}");
            let life = self.ends[end].life;
            assert_ne!(life, Life::Gone, "end {end} completes work after its reset");
            let is_from_srq = completion.wr_id & RECEIVE != 0 && self.uses_srq(end);
            assert!(life != Life::Leaving || is_from_srq, "end {end} completes work after its reset");
            assert_ne!(life, Life::Emptied, "end {end} completes work after Last WQE Reached");
            let solicited = if completion.wr_id & RECEIVE == 0 {
                assert_eq!(index, self.ends[end].send_cq, "a send completes on the wrong CQ");
                self.check_send(end, completion);
                false
            } else {
                self.check_receive(end, index, completion)
            };
            self.check_wake_up(index, solicited || completion.status != Success);
        }
        completions.len()
    }

    fn end_with(&self, host: usize, qpn: rxe_core::Qpn) -> Option<usize> {
        self.ends.iter().rposition(|end| (end.host, end.qpn) == (host, qpn))
    }

    pub fn uses_srq(&self, end: usize) -> bool {
        self.ends[end].queues.iter().any(|&queue| self.queues[queue].srq().is_some())
    }

    /// Polls as many completions as an end's CQs can hold, and so none that still waits for room.
    pub fn poll_what_is_there(&mut self, end: usize) {
        for cq in self.cqs_of_end(end) {
            self.poll(cq, self.cqs[cq].capacity as usize);
        }
    }

    pub fn cqs_of_end(&self, end: usize) -> Vec<usize> {
        let mut cqs: Vec<_> = self.ends[end].queues.iter().map(|&queue| self.cq_of(queue, end)).collect();
        cqs.push(self.ends[end].send_cq);
        cqs.sort_unstable();
        cqs.dedup();
        cqs
    }

    pub fn take_events(&mut self) {
        let mut has_polled = false;
        for host in 0..self.managers.len() {
            for (first, kind) in self.net.host(host).events() {
                let index = self.end_with(host, self.ends[first as usize].qpn).unwrap();
                trace!(self, "end {index} gets {kind:?}");
                let is_expected = matches!(kind, EventKind::LastWqeReached | EventKind::QpAccessError);
                assert!(
                    is_expected && self.ends[index].is_excused,
                    "end {index} gets {kind:?} for no reason"
                );
                if kind == EventKind::LastWqeReached {
                    assert_ne!(self.ends[index].life, Life::Emptied, "Last WQE Reached comes twice");
                    assert_ne!(self.ends[index].life, Life::Gone, "Last WQE Reached comes after a reset");
                    self.poll_what_is_there(index);
                    self.ends[index].life = Life::Emptied;
                    has_polled = true;
                }
            }
        }
        // The room that those polls have made may have let another QP's event come.
        if has_polled {
            self.take_events();
        }
    }

    /// Notes, from the link's record, the latest PSN that each responder has answered.
    fn read_record(&mut self) {
        let net = self.net.clone();
        let record = net.record();
        for sent in &record[std::mem::replace(&mut self.record_read, record.len())..] {
            trace!(self, "    at {} QP {} sent {:?}", sent.at.as_nanos(), sent.sender, sent.header);
            let answered = match sent.header.body {
                Body::Ack(Aeth { syndrome: Syndrome::Nak(_) | Syndrome::Rnr(_), .. }) => {
                    sent.header.psn + u32::MAX
                }
                body if body.is_response() => sent.header.psn,
                _ => continue,
            };
            // The connections to the plain host have a referee of their own.
            let Some(end) = self.ends.iter_mut().rfind(|end| end.qpn == sent.sender) else { continue };
            end.answered = end.answered.filter(|old| old.since(answered) > 0).or(Some(answered));
        }
    }

    fn check_wake_up(&mut self, index: usize, solicited: bool) {
        let watched = &mut self.cqs[index];
        let wake_ups = watched.cq.wake_ups();
        assert!(wake_ups <= watched.arms, "CQ {index} raises more events than were asked for");
        let Some(armed) = &mut watched.armed else { return };
        if armed.older > 0 {
            armed.older -= 1;
        } else if solicited || !armed.solicited_only {
            assert!(wake_ups > armed.wake_ups_before, "CQ {index} loses a wake-up");
        }
    }

    fn check_send(&mut self, index: usize, completion: &Completion) {
        let (number, status) = (completion.wr_id as usize, completion.status);
        assert!(number >= self.ends[index].ended, "send {number} of end {index} completes twice or late");
        self.end_silently(index, number);
        let end = &mut self.ends[index];
        let request = &end.requests[number];
        let is_cut_short = status == Flushed || status == RetryExceeded && request.fate != Flushed;
        assert!(
            status == request.fate || end.is_excused && is_cut_short,
            "send {number} of end {index} ends with {status:?}, not {:?}",
            request.fate
        );
        if status == Success {
            assert!(request.flags.contains(SendFlags::SIGNALED), "an unsignaled send completes");
            assert_eq!(completion.kind, request.kind);
        } else if end.is_reliable() {
            end.requests[number..].iter_mut().for_each(|request| request.fate = Flushed);
            end.is_poisoned = true;
        }
        self.end_request(index, status);
    }

    /// Records that the requests before `number` have ended without a completion.
    pub fn end_silently(&mut self, index: usize, number: usize) {
        for skipped in self.ends[index].ended..number {
            let is_lost = self.ends[index].requests[skipped].must_complete();
            assert!(!is_lost, "the completion of send {skipped} of end {index} is lost");
            self.end_request(index, Success);
        }
    }

    fn end_request(&mut self, index: usize, status: Status) {
        let end = &mut self.ends[index];
        let (number, is_reliable) = (end.ended, end.is_reliable());
        end.ended += 1;
        let request = &mut end.requests[number];
        let buffer = request.buffer.take().unwrap();
        match request.operation {
            _ if status != Success => {}
            Operation::Read(_) | Operation::Atomic(..) => {
                let is_right = buffer.landed(request.data.len()) == request.data;
                assert!(is_right, "send {number} of end {index} brings back the wrong bytes");
            }
            Operation::Write(..) | Operation::AtomicWrite(..) if is_reliable => {
                self.check_written(index, number)
            }
            _ => {}
        }
    }

    fn check_written(&self, sender: usize, number: usize) {
        let end = &self.ends[sender];
        let (write, later) = end.requests[number..].split_first().unwrap();
        if !later.iter().any(|later| later.changes_arena() && later.overlaps(write)) {
            let is_right = self.ends[end.peer].arena.read(write.place.start, write.place.len()) == write.data;
            assert!(is_right, "write {number} of end {sender} completes, and its bytes are not there");
        }
    }

    /// Checks a receive completion. Returns true if it is known to have been solicited.
    fn check_receive(&mut self, index: usize, cq: usize, completion: &Completion) -> bool {
        let Completion { wr_id, status, byte_len, .. } = *completion;
        let find = |&queue: &usize| {
            Some((queue, self.queues[queue].posted.iter().position(|(id, _)| *id == wr_id)?))
        };
        let found = self.ends[index].queues.iter().find_map(find);
        let (queue, place) =
            found.unwrap_or_else(|| panic!("receive {wr_id} of end {index} completes twice"));
        assert!(
            place == 0 || self.queues[queue].srq().is_some(),
            "a receive of end {index} is lost or overtaken"
        );
        let (_, buffer) = self.queues[queue].posted.remove(place).unwrap();
        let user = self.queues[queue].users.iter_mut().find(|user| user.end == index).unwrap();
        assert_eq!(user.cq, cq, "a receive completes on the wrong CQ");
        assert!(
            std::mem::replace(&mut user.latest, wr_id) < wr_id,
            "the receives of end {index} change order"
        );
        if status != Success {
            assert!(
                status == Flushed && self.ends[index].is_excused,
                "a receive of end {index} gets {status:?}"
            );
            return false;
        }
        let message =
            buffer.landed(if completion.kind == CompletionKind::Receive { byte_len as usize } else { 0 });
        if self.ends[index].is_reliable() {
            self.match_next(index, queue, completion, &message)
        } else {
            self.match_any(index, completion, &message);
            false
        }
    }

    /// A reliable connection delivers exactly the next message.
    fn match_next(&mut self, index: usize, queue: usize, completion: &Completion, message: &[u8]) -> bool {
        let (sender, answered) = (self.ends[index].peer, self.ends[index].answered);
        let is_next = |request: &Request| {
            [Receiver::End(index), Receiver::Queue(queue)].contains(&request.to)
                && request.announcement().is_some()
                && request.received_by.is_empty()
        };
        let number = self.ends[sender].requests.iter().position(is_next).expect("a message that nobody sent");
        let request = &mut self.ends[sender].requests[number];
        assert!(
            is_of(request, completion, message),
            "end {index} does not get send {number} of end {sender}"
        );
        let is_answered = answered.is_some_and(|psn| psn.since(request.last_psn) >= 0);
        let may_be_delayed = self.delays_acks && !request.flags.contains(SendFlags::SIGNALED);
        assert!(is_answered || may_be_delayed, "a receive of end {index} completes before its ACK has left");
        request.received_by.push(index);
        let solicited = request.flags.contains(SendFlags::SOLICITED);
        if completion.kind == CompletionKind::ReceiveWrite {
            self.check_written(sender, number);
        }
        solicited
    }

    /// UC and UD deliver some message that was sent here, whole, and twice only if the link doubled it.
    fn match_any(&mut self, index: usize, completion: &Completion, mut message: &[u8]) {
        let (mut sender, mut to) = (self.ends[index].peer, Receiver::End(index));
        if self.ends[index].setup.kind == QpType::Ud {
            let route = route_of_grh(message.split_off(..GRH_LEN).unwrap().try_into().unwrap()).unwrap();
            sender = self.ends.iter().position(|end| Some(end.qpn) == completion.source_qpn).unwrap();
            assert_eq!(route.source, self.net.host(self.ends[sender].host).ip);
            if route.destination == self.group && self.ends[index].in_group {
                to = Receiver::Group;
            }
        }
        let candidates = self.ends[sender].requests.iter_mut().enumerate();
        let matching =
            candidates.filter(|(_, request)| request.to == to && is_of(request, completion, message));
        let found = matching.min_by_key(|(_, request)| request.received_by.contains(&index));
        let (number, request) =
            found.unwrap_or_else(|| panic!("end {index} gets a message that nobody sent it"));
        assert!(
            self.faults.duplication > 0.0 || !request.received_by.contains(&index),
            "a message comes twice"
        );
        request.received_by.push(index);
        // Only its immediate data tells which write this was.
        if completion.kind == CompletionKind::ReceiveWrite {
            self.check_written(sender, number);
        }
    }
}

fn is_of(request: &Request, completion: &Completion, message: &[u8]) -> bool {
    request.announcement() == Some((completion.kind, completion.extra))
        && match completion.kind {
            CompletionKind::Receive => request.data == message,
            _ => request.data.len() == completion.byte_len as usize,
        }
}
