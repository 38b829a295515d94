//! A lane is a group of QPs under one lock, with one batch of outgoing packets and one set of timers.

mod paths;
mod publish;
mod receive;
mod strict;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;

use paths::{PathId, Paths};

use crate::memory::{KeyCache, Keys};
use crate::outbox::Outbox;
use crate::qp::{Cx, PortView, Qp};
use crate::strict::Audit;
use crate::sync::NumberMap;
use crate::wire::icrc::Icrc;
use crate::{Cq, Instant, Limits, QpChange, QpState, Qpn, Result};

/// The most packets that one run sends, so that the lock is soon free and answers are soon read.
const RUN_PACKETS: u32 = 256;
/// How many waiting QPs may probe at once when their path has fallen silent.
const RELEASED_BY_SILENCE: usize = 16;

/// A QP and its place in the lane's schedule.
struct Seat {
    qp: Qp,
    path: PathId,
    /// Its share of the path's packets in flight.
    charged: u64,
    awaits_turn: bool,
    is_urgent: bool,
    /// Its earliest entry among the timers.
    timer: Instant,
}

pub struct Lane {
    seats: NumberMap<Qpn, Box<Seat>>,
    pub keys: KeyCache,
    icrc: Icrc,
    /// The QP that is being given packets. It is scheduled once, after the last of them.
    receiving: Option<Qpn>,
    pub out: Outbox,
    /// The latest time that a caller has given.
    now: Instant,
    paths: Paths,
    /// QPs that owe a response or a probe, which no window holds back.
    urgent: VecDeque<Qpn>,
    /// An entry may be early or stale: a deadline that moves on is looked at only when it comes up.
    timers: BinaryHeap<Reverse<(Instant, Qpn)>>,
    /// CQs whose event is held back by moderation, and until when.
    moderated: Vec<(Instant, Arc<Cq>)>,
    is_strict: bool,
}

impl Lane {
    pub fn new(keys: Arc<Keys>, out: Outbox, most_window: u64, is_strict: bool) -> Self {
        let (seats, icrc, receiving, now, urgent, timers, moderated) = Default::default();
        let (keys, paths) = (KeyCache::new(keys), Paths::new(most_window));
        Self { seats, keys, icrc, receiving, out, now, paths, urgent, timers, moderated, is_strict }
    }

    pub fn set_time(&mut self, now: Instant) {
        self.now = self.now.max(now);
    }

    pub fn insert(&mut self, mut qp: Qp) {
        qp.audit = self.is_strict.then(|| Box::new(Audit::new(self.keys.clone())));
        let seat = Seat {
            qp,
            path: PathId::default(),
            charged: 0,
            awaits_turn: false,
            is_urgent: false,
            timer: Instant::NEVER,
        };
        self.seats.insert(seat.qp.qpn, Box::new(seat));
    }

    /// Removes a QP that is in reset.
    pub fn remove(&mut self, qpn: Qpn) {
        self.seats.remove(&qpn);
    }

    pub fn qps(&self) -> impl Iterator<Item = &Qp> {
        self.seats.values().map(|seat| &seat.qp)
    }

    /// For what changes nothing that the schedule depends on, or is followed by [`Self::with`].
    #[inline]
    pub fn qp(&mut self, qpn: Qpn) -> Option<&mut Qp> {
        self.seats.get_mut(&qpn).map(|seat| &mut seat.qp)
    }

    /// Lets `work` at a QP, and then schedules whatever that QP has to do.
    #[inline]
    pub fn with<R>(&mut self, qpn: Qpn, work: impl FnOnce(&mut Qp, &mut Cx<'_>) -> R) -> Option<R> {
        self.with_seat(qpn, |seat, cx| work(&mut seat.qp, cx))
    }

    #[inline]
    fn with_seat<R>(&mut self, qpn: Qpn, work: impl FnOnce(&mut Seat, &mut Cx<'_>) -> R) -> Option<R> {
        let seat = self.seats.get_mut(&qpn)?;
        let path = self.paths.get(seat.path);
        let result = work(seat, &mut Cx { now: self.now, keys: &mut self.keys, out: &mut self.out, path });

        let in_flight = seat.qp.in_flight();
        path.in_flight = path.in_flight + in_flight - std::mem::replace(&mut seat.charged, in_flight);
        if !seat.is_urgent && (seat.qp.owes_response() || seat.qp.owes_probe()) {
            seat.is_urgent = true;
            self.urgent.push_back(qpn);
        }
        if !seat.awaits_turn && seat.qp.can_request() {
            seat.awaits_turn = true;
            path.ready.push_back(qpn);
        }
        self.paths.offer(seat.path);
        let deadline = seat.qp.deadline();
        if deadline < seat.timer {
            seat.timer = deadline;
            self.timers.push(Reverse((deadline, qpn)));
        }
        Some(result)
    }

    /// Sends what can be sent, up to a bound, and publishes what has finished.
    pub fn run(&mut self) {
        self.finish_receiving();
        let mut sent = 0;
        while sent < RUN_PACKETS {
            // Responses and requests take turns, so that neither starves the other.
            let (urgent, turn) = (self.urgent.pop_front(), self.paths.next_turn());
            if urgent.is_none() && turn.is_none() {
                break;
            }
            sent += urgent.and_then(|qpn| self.with_seat(qpn, Seat::serve)).unwrap_or(0);
            sent += turn.and_then(|qpn| self.with_seat(qpn, Seat::take_turn)).unwrap_or(0);
        }
        self.publish();
    }

    /// Acts on the deadlines up to `now`.
    pub fn expire(&mut self, now: Instant) {
        while let Some(&Reverse((at, qpn))) = self.timers.peek()
            && at <= now
        {
            self.timers.pop();
            if self.with_seat(qpn, |seat, cx| seat.expire(at, cx)) == Some(true) {
                self.release_waiting(qpn);
            }
        }
        self.moderated.extract_if(.., |(at, _)| *at <= now).for_each(|(_, cq)| cq.expire());
    }

    /// The window of a silent path may be taken up by QPs whose peers are gone. Those that wait
    /// behind them should not have to find that out one at a time.
    fn release_waiting(&mut self, silent: Qpn) {
        let Some(id) = self.seats.get(&silent).map(|seat| seat.path) else { return };
        for _ in 0..RELEASED_BY_SILENCE {
            let Some(qpn) = self.paths.get(id).ready.pop_front() else { return };
            self.with_seat(qpn, |seat, _| {
                seat.awaits_turn = false;
                seat.qp.probe();
            });
        }
    }

    /// When it next has something to do.
    #[inline]
    pub fn deadline(&self) -> Instant {
        if !(self.urgent.is_empty() && self.paths.is_idle() && self.out.outcomes.is_empty()) {
            return Instant::default();
        }
        self.timer()
    }

    #[inline]
    pub fn timer(&self) -> Instant {
        let timer = self.timers.peek().map_or(Instant::NEVER, |Reverse((at, _))| *at);
        self.moderated.iter().fold(timer, |earliest, (at, _)| earliest.min(*at))
    }

    pub fn modify(&mut self, qpn: Qpn, change: &QpChange, port: PortView<'_>, limits: &Limits) -> Result<()> {
        // Gathered posts leave while the QP is still as it was when they were made.
        self.run();
        let Some(qp) = self.qp(qpn) else { return Ok(()) };
        let route = qp.check(change, port, limits)?;
        self.with(qpn, |qp, cx| qp.modify(change, route, port, cx));
        if change.state == Some(QpState::Reset) {
            self.publish();
            self.with(qpn, |qp, _| qp.audit.iter_mut().for_each(|audit| audit.clear(&qp.sq.slots)));
            self.out.counters.discarded_wrs += self.with(qpn, |qp, _| qp.clear()).unwrap_or(0);
        }
        if route.is_some() || change.state == Some(QpState::Reset) {
            self.change_path(qpn);
        }
        self.run();
        Ok(())
    }

    fn change_path(&mut self, qpn: Qpn) {
        let Some(seat) = self.seats.get_mut(&qpn) else { return };
        let old = self.paths.get(seat.path);
        old.in_flight -= std::mem::take(&mut seat.charged);
        if std::mem::take(&mut seat.awaits_turn) {
            old.ready.retain(|&other| other != qpn);
        }
        self.paths.offer(seat.path);
        self.paths.detach(seat.path);
        let Qp { kind, attr, route, .. } = &seat.qp;
        let is_paced = kind.is_reliable() && attr.state != QpState::Reset;
        seat.path = if is_paced { self.paths.attach(route, attr.dest_qpn) } else { PathId::default() };
        self.with(qpn, |_, _| ());
    }
}

impl Seat {
    fn serve(&mut self, cx: &mut Cx<'_>) -> u32 {
        self.is_urgent = false;
        self.qp.respond(cx) + if self.qp.owes_probe() { self.qp.request(cx) } else { 0 }
    }

    fn take_turn(&mut self, cx: &mut Cx<'_>) -> u32 {
        self.awaits_turn = false;
        // Its ACKs go first, so that no reply overtakes them.
        self.qp.respond(cx) + self.qp.request(cx)
    }

    /// Gives whether the whole path has fallen silent.
    fn expire(&mut self, entry: Instant, cx: &mut Cx<'_>) -> bool {
        if entry == self.timer {
            self.timer = Instant::NEVER;
        }
        self.qp.deadline() <= cx.now && self.qp.expire(cx) && cx.path.is_silent(cx.now)
    }
}
