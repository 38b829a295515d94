//! Every interleaving of callers and the background thread, as they pass the sockets between them.

#[path = "../src/engine/ownership.rs"]
mod ownership;

use std::sync::atomic::Ordering::{AcqRel, Acquire};

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicBool, AtomicU8};
use loom::sync::{Arc, MutexGuard};
use loom::thread;
use ownership::{Duty, Input, Owner, Ownership, Role};

struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }

    fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.0.try_lock().ok()
    }
}

struct Device {
    ownership: Ownership<()>,
    /// Loom fails the test if two threads take from it with nothing to order them.
    socket: UnsafeCell<()>,
    alarm: AtomicBool,
}

impl Device {
    fn apply(&self, input: Input) {
        if self.ownership.apply(input) {
            self.alarm.swap(true, AcqRel);
        }
    }

    fn poll(&self) {
        if let Some(_receiver) = self.ownership.try_read() {
            self.socket.with_mut(|_| thread::yield_now());
        }
    }

    /// One turn of the background thread, from waking to sleeping again.
    fn turn(&self, last: Duty) -> Duty {
        self.alarm.swap(false, AcqRel);
        let duty = self.ownership.next_duty(last);
        if duty == Duty::Serve {
            // The ring receives with no lock held.
            self.socket.with_mut(|_| ());
        }
        duty
    }
}

/// Runs the callers beside three turns of the background thread, whose first lease may run out.
fn check(start: Option<Role>, expires: bool, callers: &'static [fn(&Device)]) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let (socket, alarm) = (UnsafeCell::new(()), AtomicBool::new(false));
        let device = Arc::new(Device { ownership: Ownership::new(()), socket, alarm });
        start.into_iter().for_each(|role| device.apply(Input::Claim(role)));
        let mut duty = device.turn(Duty::Serve);
        let spawn = |&caller: &fn(&Device)| {
            let device = device.clone();
            thread::spawn(move || caller(&device))
        };
        let callers: Vec<_> = callers.iter().map(spawn).collect();
        if expires {
            device.apply(Input::Expire);
        }
        (0..3).for_each(|_| duty = device.turn(duty));
        callers.into_iter().for_each(|caller| caller.join().unwrap());

        // No wake-up is lost: if the thread sleeps on, it is doing what the owner needs.
        let owner = device.ownership.owner();
        let is_right = if duty == Duty::Serve { owner == Owner::Background } else { owner.is_callers() };
        assert!(is_right || device.alarm.load(Acquire), "asleep in {duty:?}, with {owner:?}");
    });
}

fn poller(device: &Device) {
    device.apply(Input::Claim(Role::Poller));
    device.poll();
}

fn waiter(device: &Device) {
    device.apply(Input::Claim(Role::Waiter));
    device.poll();
    device.apply(Input::ArmByWaiter);
}

fn sleeper(device: &Device) {
    device.apply(Input::Release);
}

#[test]
fn a_claim_races_with_a_sleep() {
    check(None, false, &[poller, sleeper]);
    check(None, false, &[waiter, sleeper]);
}

#[test]
fn a_sleep_takes_the_sockets_from_a_caller_that_is_reading() {
    check(Some(Role::Poller), false, &[poller, sleeper]);
    check(Some(Role::Waiter), false, &[waiter, sleeper]);
}

#[test]
fn a_lease_runs_out_while_callers_read() {
    check(Some(Role::Poller), true, &[poller, waiter]);
}

#[test]
fn only_a_waiter_keeps_the_sockets_when_it_arms() {
    let after_arm = |owner| ownership::step(owner, Input::ArmByWaiter);
    assert_eq!(after_arm(Owner::Callers(Role::Waiter)), (Owner::Callers(Role::Waiter), false));
    assert_eq!(after_arm(Owner::Callers(Role::Poller)), (Owner::Background, true));
}
