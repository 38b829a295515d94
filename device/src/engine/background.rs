//! The background thread. It serves the sockets unless callers do, and keeps the slow timers.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use rxe_core::Instant;
use urxe_net::Waiter;

use super::doorbells::{self, Deferral};
use super::ownership::{Duty, Input, Owner, Role};
use super::spin::Spin;
use super::timing::DOORBELL_WAIT;
use super::{Arrivals, Engine};

pub(super) enum Command {
    /// Signal the channels whose events have been raised, and then answer.
    RingDoorbells(Sender<()>),
    Stop,
}

impl Engine {
    pub(super) fn command(&self, command: Command) {
        // It fails only if the thread has ended.
        let _ = self.commands.send(command);
        self.port.wake();
    }

    /// Returns once the background thread has signalled every event that it has raised so far.
    pub fn finish_ringing(&self) {
        if !doorbells::is_deferring() {
            let (done, answer) = crossbeam_channel::bounded(1);
            self.command(Command::RingDoorbells(done));
            // It may be waiting for a lock of the caller's.
            let _ = answer.recv_timeout(DOORBELL_WAIT.into());
        }
    }
}

pub(super) struct Background<'a> {
    engine: &'a Engine,
    waiter: Waiter,
    spin: Spin,
    now: Instant,
    /// How soon the port has timed work of its own, as of the last round.
    port_timeout: Option<Duration>,
}

impl<'a> Background<'a> {
    pub fn new(engine: &'a Engine, waiter: Waiter) -> Self {
        Self { engine, waiter, spin: Spin::default(), now: engine.now(), port_timeout: None }
    }

    pub fn run(&mut self, commands: &Receiver<Command>) {
        let (engine, deferral) = (self.engine, Deferral::begin());
        let mut duty = Duty::Serve;
        while self.obey(commands) {
            duty = engine.ownership.next_duty(duty);
            match duty {
                Duty::Serve => self.serve(),
                Duty::HandOver => self.hand_over(),
                Duty::StandBy => self.stand_by(),
            }
            self.keep_house();
            engine.waits.unread.note_raised(deferral.take(|doorbell| self.waiter.ring(doorbell)));
        }
        self.waiter.ring_now();
        engine.tap.drain();
    }

    /// Gives whether to go on.
    fn obey(&mut self, commands: &Receiver<Command>) -> bool {
        commands.try_iter().all(|command| match command {
            Command::RingDoorbells(done) => {
                self.waiter.ring_now();
                let _ = done.send(());
                true
            }
            Command::Stop => false,
        })
    }

    fn serve(&mut self) {
        let engine = self.engine;
        self.wait_for_work();
        let (mut arrivals, last_write) = (Arrivals::new(engine), engine.writes.last());
        let received = self.waiter.deliver(&mut engine.ownership.read(), &mut arrivals);
        self.now = arrivals.finish();
        self.spin.note(self.now, received > 0);
        if engine.take_timer(self.now) {
            engine.waits.unread.forget_if_due(self.now);
        }
        engine.catch_up(self.now, || Some(engine.ownership.read()));
        engine.hca.progress(self.now);
        if engine.writes.last() != last_write && engine.polls.are_many() {
            engine.writes.note_absence();
        }
    }

    fn wait_for_work(&mut self) {
        let engine = self.engine;
        if self.spin.should_yield() || engine.waits_for_a_lane(self.now) {
            self.waiter.ring_now();
            std::thread::yield_now();
        }
        if self.spin.is_on() {
            return self.waiter.peek();
        }
        // Set first, so that either this thread sees a caller's new deadline or the caller sees this.
        engine.schedule.is_asleep.store(true, SeqCst);
        let deadline = engine.hca.deadline();
        if deadline <= self.now {
            engine.schedule.is_asleep.store(false, SeqCst);
            return self.waiter.peek();
        }
        engine.advance_timer(deadline);
        self.waiter.sleep(self.until_housekeeping());
        engine.schedule.is_asleep.store(false, SeqCst);
    }

    fn hand_over(&mut self) {
        self.now = self.engine.now();
        self.engine.begin_lease(self.now);
        self.engine.waits.note_grant();
        self.spin.stop();
    }

    fn stand_by(&mut self) {
        let engine = self.engine;
        engine.advance_timer(engine.lease_end());
        self.waiter.stand_by(self.until_housekeeping());
        self.now = engine.now();
        engine.take_timer(self.now);
        if self.now < engine.lease_end() {
            return;
        }
        // One call may outlast a lease, as when it sends a whole window.
        if engine.hca.is_busy() || engine.ownership.try_read().is_none() {
            engine.renew_lease(self.now);
        } else {
            if engine.ownership.owner() == Owner::Callers(Role::Waiter) {
                engine.waits.note_expiry();
            }
            engine.apply(Input::Expire);
        }
    }

    fn until_housekeeping(&self) -> Option<Duration> {
        let deadline = self.engine.gsi.deadline().min(self.engine.tap.deadline(self.now));
        let timeout = (deadline != Instant::NEVER).then(|| deadline - self.engine.now());
        timeout.into_iter().chain(self.port_timeout).min()
    }

    fn keep_house(&mut self) {
        let engine = self.engine;
        self.port_timeout = engine.port.run_timers();
        while let Some(notice) = self.waiter.next_notice() {
            // A dead neighbour's last packets come before the news of its death.
            engine.drain(engine.ownership.read());
            self.work_off_backlogs();
            engine.on_notice(&notice);
        }
        if engine.gsi.deadline() <= self.now {
            engine.gsi.expire(engine, self.now);
        }
        if engine.tap.deadline(self.now) <= self.now {
            engine.expire_faults();
        }
    }

    fn work_off_backlogs(&self) {
        let _alone = self.engine.ownership.read();
        // A batch begins with them.
        drop(self.engine.hca.receiving(self.now));
    }
}
