//! Which QP sends next, and when each has to be looked at again.

use super::Lane;
use super::paths::NO_PEER;
use super::timers::TimerId;
use crate::outbox::Outcome;
use crate::peer::{Class, Demand, Grant, PeerId};
use crate::qp::{Cx, Qp};
use crate::wire::Wire;
use crate::{Instant, Ping, QpState, Qpn};

/// [`Lane::transmit`] starts no further turn after this many packets.
const MOST_PACKETS: u32 = 256;
/// Answers are sent in runs of up to this many packets. An ACK between two requests would split their GSO
/// send.
const ANSWERS_TOGETHER: u32 = 64;

/// A QP's scheduling state. The queues may hold stale entries, which these flags identify.
pub(super) struct Place {
    pub path: usize,
    /// True for each of its path's class queues that the QP is in. The next two flags do the same for the
    /// lane's lists.
    in_class: [bool; Class::ALL.len()],
    is_to_be_served: bool,
    is_dirty: bool,
    /// The time of the lane's timer for this QP.
    pub timer: Instant,
}

impl Default for Place {
    fn default() -> Self {
        Self {
            path: NO_PEER,
            in_class: [false; Class::ALL.len()],
            is_to_be_served: false,
            is_dirty: false,
            timer: Instant::NEVER,
        }
    }
}

impl Place {
    /// Adds the QP to the lane's list of QPs to reschedule, unless it is there already.
    #[inline]
    pub fn mark_dirty(&mut self, qpn: Qpn, dirty: &mut Vec<Qpn>) {
        if !std::mem::replace(&mut self.is_dirty, true) {
            dirty.push(qpn);
        }
    }
}

pub struct Transmitted {
    pub packets: u32,
    /// True if another call would produce more packets.
    pub has_more: bool,
}

/// What one [`Lane::transmit`] has sent so far.
#[derive(Default)]
struct Tally {
    packets: u32,
    has_whole_turn: bool,
}

impl Tally {
    /// Returns false after a whole turn, so that the peer can work on that while the next one is built.
    #[inline]
    fn has_room(&self) -> bool {
        self.packets < MOST_PACKETS && !self.has_whole_turn
    }
}

impl Lane {
    /// Puts packets on `wire`.
    #[inline]
    pub fn transmit(&mut self, wire: &mut dyn Wire) -> Transmitted {
        let mut tally = Tally::default();
        if !self.overrun.is_empty() {
            self.settle(wire);
        }
        for index in 0..self.dirty.len() {
            let is_first = tally.has_room() && !self.has_packets();
            self.with_place(self.dirty[index], wire, |qp, place, cx| {
                place.is_dirty = false;
                if is_first {
                    bypass_queues(qp, &mut tally, cx);
                }
            });
        }
        self.dirty.clear();
        if self.has_packets() {
            self.take_turns(&mut tally, wire);
        }
        Transmitted { packets: tally.packets, has_more: self.has_packets() }
    }

    /// Sends answers and requests alternately, so that neither starves the other.
    #[inline(never)]
    fn take_turns(&mut self, tally: &mut Tally, wire: &mut dyn Wire) {
        while tally.has_room() && self.has_packets() {
            let enough = tally.packets + ANSWERS_TOGETHER;
            while tally.packets < enough
                && let Some(qpn) = self.to_serve.pop_front()
            {
                self.with_place(qpn, wire, |qp, place, cx| {
                    place.is_to_be_served = false;
                    tally.packets += qp.serve(cx);
                });
            }
            if let Some(path) = self.paths.next() {
                self.give_turn(path, tally, wire);
            }
        }
    }

    #[inline]
    fn has_packets(&self) -> bool {
        !(self.to_serve.is_empty() && self.paths.is_idle())
    }

    /// Schedules the QPs that have had posts or packets, and fails those whose CQ has overrun.
    #[inline(never)]
    fn settle(&mut self, wire: &mut dyn Wire) {
        for index in 0..self.dirty.len() {
            self.with_place(self.dirty[index], wire, |_, place, _| place.is_dirty = false);
        }
        self.dirty.clear();
        while let Some(qpn) = self.overrun.pop() {
            self.with(qpn, wire, Qp::fail_fatally);
        }
    }

    /// Lets the next QP of a path send, in the first class that the peer allows.
    #[inline]
    fn give_turn(&mut self, index: usize, tally: &mut Tally, wire: &mut dyn Wire) {
        let mut until = Instant::NEVER;
        for class in self.paths[index].path.order() {
            let Some((qpn, demand)) = self.front(index, class) else { continue };
            match self.paths[index].path.take(class, demand, self.now) {
                Ok(grant) => return self.use_grant(index, class, qpn, &grant, tally, wire),
                Err(at) => until = until.min(at),
            }
        }
        let entry = &mut self.paths[index];
        entry.path.leave_unused_lines(self.now);
        self.timers.advance(&mut entry.timer, until, TimerId::Path(index));
        if entry.path.has_qps() {
            self.paths.block(index);
        }
        self.paths.pass_on_wake_ups(index);
    }

    /// Returns the first QP in a path's queue that still wants a turn of that class.
    #[inline]
    fn front(&mut self, index: usize, class: Class) -> Option<(Qpn, Demand)> {
        let path = &mut self.paths[index].path;
        loop {
            let qpn = path.front(class)?;
            let entry = self
                .qps
                .get_mut(&qpn)
                .filter(|entry| entry.1.path == index && entry.1.in_class[class as usize]);
            match entry.map(|entry| &mut **entry) {
                Some((qp, _)) if qp.class() == Some(class) => return Some((qpn, qp.demand())),
                Some((_, place)) => place.in_class[class as usize] = false,
                None => {}
            }
            path.pop(class);
        }
    }

    #[inline]
    fn use_grant(
        &mut self,
        index: usize,
        class: Class,
        qpn: Qpn,
        grant: &Grant,
        tally: &mut Tally,
        wire: &mut dyn Wire,
    ) {
        self.paths[index].path.pop(class);
        self.with_place(qpn, wire, |qp, place, cx| {
            place.in_class[class as usize] = false;
            // Send the QP's ACKs first, so that the program's reply to a message does not overtake its ACK.
            if place.is_to_be_served {
                tally.packets += qp.serve(cx);
            }
            use_turn(qp, grant, tally, cx);
        });
        self.paths[index].path.leave_unused_lines(self.now);
        if self.paths[index].path.has_qps() {
            self.paths.offer(index);
        }
        self.paths.pass_on_wake_ups(index);
    }

    /// Calls `work` on a QP, and then schedules whatever that QP has to do next.
    #[inline]
    pub(super) fn with<R>(
        &mut self,
        qpn: Qpn,
        wire: &mut dyn Wire,
        work: impl FnOnce(&mut Qp, &mut Cx<'_>) -> R,
    ) -> Option<R> {
        self.with_place(qpn, wire, |qp, _, cx| work(qp, cx))
    }

    #[inline]
    fn with_place<R>(
        &mut self,
        qpn: Qpn,
        wire: &mut dyn Wire,
        work: impl FnOnce(&mut Qp, &mut Place, &mut Cx<'_>) -> R,
    ) -> Option<R> {
        let (qp, place) = &mut **self.qps.get_mut(&qpn)?;
        let path = &mut self.paths[place.path].path;
        let cx = &mut Cx { now: self.now, keys: &mut self.keys, out: &mut self.out, wire, path };
        let result = work(qp, place, cx);

        let wants = qp.settle(cx);
        if wants.service && !std::mem::replace(&mut place.is_to_be_served, true) {
            self.to_serve.push_back(qpn);
        }
        if let Some(class) = wants.turn.filter(|&class| !place.in_class[class as usize]) {
            place.in_class[class as usize] = true;
            // A newly active class may be able to send even if the path's other classes are blocked.
            if path.enqueue(class, qpn) { self.paths.wake(place.path) } else { self.paths.offer(place.path) }
        }
        self.timers.advance(&mut place.timer, wants.deadline, TimerId::Qp(qpn));
        self.paths.pass_on_wake_ups(place.path);
        Some(result)
    }

    /// Puts a QP whose attributes have changed on the path to its peer.
    pub(super) fn choose_path(&mut self, qpn: Qpn, wire: &mut dyn Wire) {
        let Some(entry) = self.qps.get(&qpn) else { return };
        let (qp, old) = (entry.0.context(), entry.1.path);
        let (state, timeout, mtu) = (qp.attr.state, qp.timeout(), qp.attr.path_mtu);
        let has_peer = qp.kind.is_reliable() && matches!(state, QpState::Rtr | QpState::Rts | QpState::Sqd);
        let peer = has_peer.then(|| PeerId::of(qp.route.destination, qp.attr.dest_qpn));
        let is_local = qp.route.source == qp.route.destination || qp.route.destination.is_loopback();
        let new = if peer == self.paths[old].peer { old } else { self.paths.attach(peer, mtu) };
        if new != old {
            self.paths[new].path.with_peer(|peer| peer.is_on_this_host = is_local);
            self.with(qpn, wire, Qp::leave_path);
            self.qps
                .entry(qpn)
                .and_modify(|entry| (entry.1.path, entry.1.in_class) = (new, Default::default()));
            if let Some(at) = self.paths.detach(old) {
                self.timers.remove(at, TimerId::Path(old));
            }
            self.with(qpn, wire, |_, _| ());
        }
        if self.paths[new].path.note_timeout(timeout) {
            self.paths.wake(new);
        }
    }

    /// Handles every deadline up to `until`. The caller must have passed in every packet that arrived by
    /// then.
    pub fn expire(&mut self, until: Instant, wire: &mut dyn Wire) {
        self.settle(wire);
        self.set_time(until);
        while let Some(timer) = self.timers.pop(until) {
            match timer {
                TimerId::Qp(qpn) => {
                    self.with_place(qpn, wire, |qp, place, cx| {
                        place.timer = Instant::NEVER;
                        qp.expire(until, cx);
                    });
                }
                TimerId::Path(index) => {
                    self.paths[index].timer = Instant::NEVER;
                    self.paths.wake(index);
                }
                TimerId::LateOutcomes => {
                    if let Some(late) = &mut self.late {
                        late.timer = Instant::NEVER;
                    }
                    self.out.outcomes.push((Qpn::default(), Outcome::LateOnesDue));
                }
            }
        }
        self.moderated.extract_if(..=(until, usize::MAX), |_, _| true).for_each(|(_, cq)| cq.expire());
    }

    /// Returns true if [`Self::transmit`] or [`Self::publish`] has work to do now.
    #[inline]
    pub fn is_due(&self) -> bool {
        self.has_packets() || self.has_outcomes() || !(self.dirty.is_empty() && self.out.persists.is_empty())
    }

    /// Returns when [`Self::expire`] is next needed.
    #[inline]
    pub fn timer(&self) -> Instant {
        let timer = self.timers.first();
        self.moderated.first_key_value().map_or(timer, |((at, _), _)| timer.min(*at))
    }
}

/// Fast path: if no other QP is queued, this one sends at once. What it cannot send now is queued as usual.
#[inline]
fn bypass_queues(qp: &mut Qp, tally: &mut Tally, cx: &mut Cx<'_>) {
    qp.end_batch(cx);
    if qp.needs_service() {
        tally.packets += qp.serve(cx);
    }
    if !cx.path.has_qps()
        && let Some(class) = qp.class()
        && let Ok(grant) = cx.path.take(class, qp.demand(), cx.now)
    {
        qp.wait_for_turn(cx.now);
        use_turn(qp, &grant, tally, cx);
    }
}

fn use_turn(qp: &mut Qp, grant: &Grant, tally: &mut Tally, cx: &mut Cx<'_>) {
    if let Some(depth) = qp.take_read_depth() {
        qp.context().send_ping(|own, peer| Ping::of_read_depth(own, peer, depth), cx);
    }
    let (steps, is_whole_turn) = qp.send(grant, cx);
    (tally.packets, tally.has_whole_turn) = (tally.packets + steps, is_whole_turn);
    if let Some(flight) = grant.ping {
        qp.context().send_ping(|own, peer| Ping::new(own, peer, flight), cx);
    }
    if grant.hello {
        qp.context().send_hello(cx);
    }
}
