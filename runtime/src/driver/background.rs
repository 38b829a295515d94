//! The background thread. It serves the sockets when the program's threads do not, and runs the slow timers.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crossbeam_channel::Receiver;
use rxe_core::Instant;
use urxe_net::Waiter;

use super::channel::Deferral;
use super::{Arrivals, Engine};
use crate::policy::{Duty, Spin};

pub(super) enum Command {
    Stop,
}

impl Engine {
    pub(super) fn command(&self, command: Command) {
        // This fails only if the thread has ended.
        let _ = self.commands.send(command);
        self.port.wake();
    }
}

pub(super) struct Background<'a> {
    engine: &'a Engine,
    waiter: Waiter,
    spin: Spin,
    now: Instant,
    /// The time until the port's own next timer, as of the last round.
    port_timeout: Option<Duration>,
}

impl<'a> Background<'a> {
    pub fn new(engine: &'a Engine, waiter: Waiter) -> Self {
        Self { engine, waiter, spin: Spin::NEW, now: engine.now(), port_timeout: None }
    }

    pub fn run(&mut self, commands: &Receiver<Command>) {
        let mut duty = Duty::Serve;
        while !matches!(commands.try_recv(), Ok(Command::Stop)) {
            let was_serving = duty == Duty::Serve;
            duty = self.engine.next_duty(duty, self.now);
            match duty {
                Duty::Serve => self.serve(),
                Duty::StandBy { .. } => self.stand_by(was_serving),
            }
            self.keep_house();
        }
        self.engine.tap.drain();
    }

    fn serve(&mut self) {
        let engine = self.engine;
        self.wait_for_work();
        engine.timer.end_sleep(engine.now(), engine);
        let (deferral, mut arrivals) = (Deferral::begin(), Arrivals::new(engine, None));
        let received = self.waiter.deliver(&mut engine.receiver.lock(), &mut arrivals);
        self.now = arrivals.finish();
        if arrivals.has_write() {
            engine.written_in_background_at.store(self.now, Relaxed);
        }
        self.spin.note(self.now, received > 0);
        engine.catch_up(self.now, || Some(engine.receiver.lock()));
        engine.adapter.progress(self.now);
        deferral.end_in_background();
    }

    fn wait_for_work(&mut self) {
        let engine = self.engine;
        if self.spin.should_yield() || engine.is_held_up(self.now) {
            std::thread::yield_now();
        }
        if !self.spin.is_on() && engine.timer.begin_sleep(|| engine.adapter.deadline(), self.now, engine) {
            self.waiter.sleep(self.until_housekeeping());
        } else {
            self.waiter.peek();
        }
    }

    fn stand_by(&mut self, was_serving: bool) {
        let engine = self.engine;
        if was_serving {
            let (_deferral, mut arrivals) = (Deferral::begin(), Arrivals::new(engine, None));
            self.waiter.stop_receiving(&mut engine.receiver.lock(), &mut arrivals);
            arrivals.finish();
            self.spin.stop();
        }
        self.waiter.stand_by(self.until_housekeeping());
        self.now = engine.now();
        engine.timer.end_sleep(self.now, engine);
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
            // Process a dead process's last packets before the news of its death.
            engine.drain(engine.receiver.lock());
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
        let _alone = self.engine.receiver.lock();
        // An empty batch is enough, since every batch starts by processing the backlogs.
        drop(self.engine.adapter.receiving(self.now));
    }
}
