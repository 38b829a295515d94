//! What a program may do next.

use std::time::Duration;

use rxe_core::Instant;

use super::model::{Armed, Life};
use super::world::{World, pick, trace};
use crate::shared::fixture::*;

impl World {
    /// Performs one random action. Time does not pass beyond `limit`.
    pub fn act(&mut self, limit: Instant) {
        let (end, cq) = (self.rng.usize(..self.ends.len()), self.rng.usize(..self.cqs.len()));
        if !self.mixed.is_empty() && self.rng.u8(..4) == 0 {
            let index = self.rng.usize(..self.mixed.len());
            self.mixed[index].act();
        }
        match self.rng.u8(..100) {
            0..2 => self.send_series(end),
            2..25 => (0..pick(&mut self.rng, &[1, 1, 2, 6])).for_each(|_| {
                self.send(end, false);
                // A post may fail the QP, and Last WQE Reached does not cover what is posted after it.
                self.take_events();
            }),
            25..44 => self.receive(end),
            44 => self.stall(end),
            45..68 => (0..self.rng.u8(1..4)).for_each(|_| _ = self.net.step(limit)),
            68..85 => {
                let most = pick(&mut self.rng, &[1, 2, 3, 100]);
                self.poll(cq, most);
            }
            85..89 => self.resize(cq),
            89..94 => self.arm(cq),
            94 => self.pause(end),
            95..98 => self.resume(end),
            _ if self.rng.f32() < self.malice => self.harm(end),
            _ => {}
        }
        self.serve_managers();
        self.take_events();
    }

    fn send(&mut self, end: usize, is_wrong: bool) {
        let shape = self.rng.fork();
        self.send_shaped(end, shape, is_wrong, false);
    }

    /// Posts several requests of the same shape, to be sent together.
    fn send_series(&mut self, end: usize) {
        let shape = self.rng.fork();
        for _ in 0..self.rng.u8(3..12) {
            let is_wrong = self.rng.f32() < self.malice / 16.0;
            self.send_shaped(end, shape.clone(), is_wrong, true);
            self.take_events();
        }
    }

    fn send_shaped(&mut self, end: usize, shape: fastrand::Rng, is_wrong: bool, gathers: bool) {
        if self.ends[end].may_send() {
            let mut request = self.random_request(end, shape);
            if is_wrong {
                self.spoil(end, &mut request);
            }
            self.post_send(end, request, gathers);
        }
    }

    /// Stalls an end's host. Only in faulty runs, since a stall causes probes and a faultless run must have
    /// none.
    fn stall(&mut self, end: usize) {
        if self.net.is_faulty() {
            let (host, time) = (self.ends[end].host, Duration::from_micros(self.rng.u64(..20_000)));
            trace!(self, "host {host} stalls for {time:?}");
            self.net.stall(host, time);
        }
    }

    fn receive(&mut self, end: usize) {
        for queue in self.ends[end].queues.clone() {
            (0..self.rng.u8(1..3)).for_each(|_| _ = self.post_receive(queue));
        }
    }

    fn resize(&mut self, index: usize) {
        let (watched, capacity) = (&mut self.cqs[index], pick(&mut self.rng, &[1, 1, 2, 3, 8, 64]));
        let resized = watched.cq.resize(capacity);
        if resized.is_ok() {
            watched.capacity = capacity;
        }
        assert_eq!(watched.cq.core.capacity(), watched.capacity);
        trace!(self, "CQ {index} is resized to {capacity}: {resized:?}");
        if resized.is_err() {
            assert_eq!(errno(resized), libc::EINVAL);
            let more = capacity as usize + 1;
            assert_eq!(self.poll(index, more), more, "CQ {index} refuses a size that would have held all");
        }
    }

    fn arm(&mut self, index: usize) {
        let is_drained = self.rng.bool();
        if is_drained {
            self.poll(index, usize::MAX);
        }
        let (watched, solicited_only) = (&mut self.cqs[index], self.rng.bool());
        let older = if is_drained { 0 } else { watched.capacity };
        watched.armed = Some(Armed { solicited_only, wake_ups_before: watched.cq.wake_ups(), older });
        watched.arms += 1;
        watched.cq.core.arm(solicited_only);
        trace!(self, "CQ {index} is armed");
    }

    pub fn move_to(&mut self, index: usize, state: QpState) {
        trace!(self, "end {index} goes to {state:?}");
        self.ends[index].qp.as_ref().unwrap().modify(&QpChange::to(state)).unwrap();
    }

    fn pause(&mut self, index: usize) {
        // With no request that may fail meanwhile: a change of state first sends what has been gathered.
        if self.ends[index].may_send()
            && !self.ends[index].is_excused
            && self.ends[index].state() == QpState::Rts
        {
            self.move_to(index, QpState::Sqd);
        }
    }

    pub fn resume(&mut self, index: usize) {
        let state = self.ends[index].state();
        if matches!(state, QpState::Sqd | QpState::Sqe) {
            self.ends[index].is_poisoned &= state == QpState::Sqd;
            self.move_to(index, QpState::Rts);
        }
    }

    /// Allows this end and its peer to fail from now on.
    pub fn excuse(&mut self, index: usize) {
        let peer = self.ends[index].peer;
        self.ends[index].is_excused = true;
        self.ends[peer].is_excused = true;
    }

    pub fn fail(&mut self, index: usize) {
        self.excuse(index);
        self.move_to(index, QpState::Error);
        self.ends[index].is_poisoned = true;
    }

    fn harm(&mut self, index: usize) {
        let (end, peer) = (&self.ends[index], self.ends[index].peer);
        match self.rng.u8(..6) {
            _ if matches!(end.life, Life::Connecting | Life::Gone) => {}
            0..2 => self.send(index, true),
            _ if end.uses_manager => self.disconnect(index),
            2 | 3 => self.fail(index),
            4 if end.is_reliable() && self.ends[peer].life != Life::Gone => {
                self.discard(index, false);
                self.discard(peer, false);
                self.reconnect([index, peer]);
            }
            _ => {
                let destroys = self.rng.bool();
                self.discard(index, destroys);
            }
        }
    }

    fn discard(&mut self, index: usize, destroys: bool) {
        self.excuse(index);
        if destroys {
            trace!(self, "end {index} is destroyed");
            self.ends[index].qp = None;
        } else {
            self.move_to(index, QpState::Reset);
        }
        for &queue in &self.ends[index].queues {
            self.queues[queue].has_lost_some |= self.queues[queue].srq().is_none();
        }
        self.take_events();
        self.poll_what_is_there(index);
        if self.uses_srq(index) {
            self.ends[index].life = Life::Leaving;
            self.cqs_of_end(index).into_iter().for_each(|cq| _ = self.poll(cq, usize::MAX));
        }
        self.ends[index].life = Life::Gone;
    }
}
