//! The faults stop, and everything must finish.

use std::time::Duration;

use super::mixed::Mixed;
use super::model::{Endpoint, Life, Owner, Receiver};
use super::requests::unreliable_byte;
use super::world::{World, first_arena, trace};
use crate::network::Faults;
use crate::shared::fixture::*;

/// Several times as long as the slowest timer, so only a real hang reaches it.
const HANG_LIMIT: Duration = Duration::from_secs(60);

impl World {
    pub fn finish(&mut self) {
        trace!(self, "the faults stop");
        self.net.set_faults(Faults::default());
        (0..self.ends.len()).for_each(|end| self.resume(end));
        self.outlast_a_neglected_cq();
        self.run_until("the connections to the plain host finish", None, |world| {
            world.mixed.iter_mut().all(Mixed::finish)
        });
        self.finish_the_healthy();
        self.check_nothing_had_to_be_recovered();
        self.drain_all();
        self.check_what_is_left();
    }

    /// Lets the network run, polling all CQs but `neglected`, until `is_done`.
    fn run_until(
        &mut self,
        what: &str,
        neglected: Option<usize>,
        mut is_done: impl FnMut(&mut Self) -> bool,
    ) {
        trace!(self, "waiting until {what}");
        let limit = self.net.now() + HANG_LIMIT;
        loop {
            self.serve_managers();
            for cq in (0..self.cqs.len()).filter(|&cq| Some(cq) != neglected) {
                self.poll(cq, usize::MAX);
            }
            if neglected.is_none() {
                self.take_events();
            }
            if is_done(self) {
                return;
            }
            assert!(self.net.now() < limit, "it never comes about that {what}");
            self.net.step(self.managers.iter().fold(limit, |next, manager| next.min(manager.deadline())));
        }
    }

    /// Checks that every request that has a receive waiting, or needs none, completes while some other CQ is
    /// never polled.
    fn outlast_a_neglected_cq(&mut self) {
        let neglected = self.rng.usize(..self.cqs.len());
        let is_held_up = |world: &Self, end: &Endpoint| {
            let own = world.ends[end.peer].queues.iter().map(|&queue| &world.queues[queue]);
            let mut receives: usize =
                own.filter(|queue| queue.srq().is_none()).map(|queue| queue.ever_posted).sum();
            let unhindered = end.requests.iter().take_while(|request| {
                request.announcement().is_none()
                    || receives.checked_sub(1).map(|left| receives = left).is_some()
            });
            unhindered.skip(end.ended).any(|request| request.must_complete())
        };
        self.run_until("the other CQs carry on", Some(neglected), |world| {
            !world
                .ends
                .iter()
                .any(|end| !end.is_excused && end.send_cq != neglected && is_held_up(world, end))
        });
    }

    fn top_up(&mut self) {
        for queue in 0..self.queues.len() {
            let is_used = self.queues[queue].users.iter().any(|user| !self.ends[user.end].is_excused);
            // A QP's own queue needs only a few receives, but the other users of an SRQ may each be holding
            // one.
            let wanted = if self.queues[queue].srq().is_some() { usize::MAX } else { 4 };
            while is_used && self.queues[queue].posted.len() < wanted && self.post_receive(queue) {}
        }
    }

    fn finish_the_healthy(&mut self) {
        // Their peers may be gone, and their half-received messages may hold an SRQ's last receives.
        for index in 0..self.ends.len() {
            let end = &self.ends[index];
            if end.is_excused && end.life != Life::Gone && !(end.uses_manager && end.life == Life::Connecting)
            {
                self.disconnect(index);
            }
        }
        // So may half-received UC messages, which only a later message can end.
        for index in
            (0..self.ends.len()).filter(|&end| self.ends[end].setup.kind == QpType::Uc).collect::<Vec<_>>()
        {
            if !self.ends[index].is_excused && self.queues[self.ends[index].queues[0]].srq().is_some() {
                let peer = self.ends[index].peer;
                self.fail(index);
                self.fail(peer);
            }
        }
        self.run_until("all is connected", None, |world| {
            world.ends.iter().all(|end| end.is_excused || end.life == Life::Connected)
        });
        let healthy =
            (0..self.ends.len()).filter(|&end| !self.ends[end].is_excused && self.ends[end].may_send());
        let (reliable, unreliable): (Vec<_>, Vec<_>) = healthy.partition(|&end| self.ends[end].is_reliable());
        reliable.into_iter().for_each(|end| self.send_a_last_message(end));
        // No straggler may take the receive of a message that is not sent again.
        self.net.run(Duration::from_millis(80));
        unreliable.into_iter().for_each(|end| self.send_a_last_message(end));
    }

    /// Sends a message that completes after all earlier ones, and that arrives whatever the transport.
    fn send_a_last_message(&mut self, index: usize) {
        let mut is_posted = false;
        self.run_until("a last message arrives", None, |world| {
            world.top_up();
            if !is_posted {
                let mut shape = world.rng.fork();
                let mut request = world.plain_request(index, &mut shape);
                request.data = noise(world.rng.u64(..), 8);
                if world.ends[index].setup.kind == QpType::Ud {
                    request.to = Receiver::End(index);
                }
                is_posted = world.post_send(index, request, false);
            }
            let end = &world.ends[index];
            is_posted
                && end.owed() == 0
                && end.requests.last().is_some_and(|last| !last.received_by.is_empty())
        });
        let end = &self.ends[index];
        if end.is_reliable() {
            let is_right = self.ends[end.peer].arena.read(0, end.shadow.len()) == end.shadow;
            assert!(is_right, "the arena of end {} is not what its peer made it", end.peer);
        }
    }

    /// Recovery would hide a missing ACK or a forgotten turn, so on a faultless link there must be none.
    fn check_nothing_had_to_be_recovered(&self) {
        if self.faults == Faults::default()
            && !self.ends.iter().any(|end| end.is_reliable() && end.is_excused)
        {
            assert!(self.mixed.iter().all(|it| it.timeouts() == 0), "the plain host needs retries");
            for counters in (0..self.managers.len()).map(|host| self.net.host(host).counters()) {
                let recoveries = [counters.loss_probes, counters.completer_retry_err, counters.icrc_errors];
                assert_eq!(recoveries, [0; 3], "a faultless link needs probes or retries");
            }
        }
    }

    fn drain_all(&mut self) {
        for index in 0..self.ends.len() {
            if !matches!(self.ends[index].life, Life::Gone | Life::Connecting) {
                self.disconnect(index);
            }
        }
        self.run_until("all is disconnected", None, |world| {
            world.ends.iter().all(|end| end.comm_id.is_none())
        });
        for index in 0..self.ends.len() {
            let end = &self.ends[index];
            if end.life != Life::Gone {
                assert_eq!(
                    end.life == Life::Emptied,
                    self.uses_srq(index),
                    "Last WQE Reached of end {index}"
                );
                self.end_silently(index, end.requests.len());
            }
        }
    }

    fn check_what_is_left(&mut self) {
        let mut lost = vec![(0, 0); self.managers.len()];
        for end in &self.ends {
            lost[end.host].0 += end.owed();
            lost[end.host].1 += end.outstanding().len();
        }
        for index in 0..self.queues.len() {
            let queue = &self.queues[index];
            let missing = queue.posted.len() - queue.srq().map_or(0, |srq| srq.available() as usize);
            assert!(missing == 0 || queue.has_lost_some, "queue {index} has lost {missing} receives");
            lost[queue.host] = (lost[queue.host].0 + missing, lost[queue.host].1 + missing);
            if let (true, Owner::Srq(srq) | Owner::Xrc(srq, _)) = (!queue.users.is_empty(), &queue.owner) {
                while srq.post(RecvWr { wr_id: 0, sges: &[] }).is_ok() {}
                assert_eq!(srq.available() as usize, queue.depth, "queue {index} has lost slots");
            }
        }
        for (host, (least, most)) in lost.into_iter().enumerate() {
            let discarded = self.net.host(host).counters().discarded_wrs as usize;
            assert!((least..=most).contains(&discarded), "{discarded} are counted as discarded, not {least}");
        }
        for end in self.ends.iter().filter(|end| end.setup.kind == QpType::Uc) {
            let bytes = end.arena.read(0, end.shadow.len()).into_iter().zip(first_arena(end.shadow.len()));
            assert!(
                bytes.enumerate().all(|(at, (byte, first))| byte == first || byte == unreliable_byte(at))
            );
        }
    }
}
