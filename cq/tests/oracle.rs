//! Checks the queue against a model: one list, of which the first `capacity` entries can be polled.

#![cfg(not(loom))]

use std::collections::VecDeque;
use std::rc::Rc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use urxe_cq::{Arm, Cq, TooSmall, Wake};

#[derive(Clone, Copy, Debug)]
enum Step {
    Push { owner: usize, solicited: bool },
    Poll(usize),
    Resize(usize),
    Arm(Arm),
    Disarm,
    Withdraw { owner: usize },
    Discard { owner: usize },
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        6 => (0..2usize, any::<bool>()).prop_map(|(owner, solicited)| Step::Push { owner, solicited }),
        3 => (0..5usize).prop_map(Step::Poll),
        2 => (1..8usize).prop_map(Step::Resize),
        3 => prop_oneof![Just(Step::Arm(Arm::Any)), Just(Step::Arm(Arm::Solicited)), Just(Step::Disarm)],
        1 => (0..2usize).prop_map(|owner| Step::Withdraw { owner }),
        1 => (0..2usize).prop_map(|owner| Step::Discard { owner }),
    ];
    prop::collection::vec(step, 0..80)
}

#[derive(Clone, Copy)]
struct Entry {
    number: usize,
    owner: usize,
    solicited: bool,
}

struct Oracle {
    entries: VecDeque<Entry>,
    capacity: usize,
    armed: Option<Arm>,
}

impl Oracle {
    fn held(&self) -> usize {
        self.entries.len().min(self.capacity)
    }

    /// Returns the wake-up due for the entries in `range`, which have just been pushed or have just become
    /// pollable.
    fn tell(&mut self, range: std::ops::Range<usize>) -> Wake {
        let mut news = self.entries.iter().take(range.end).skip(range.start);
        let is_due = self.armed.is_some_and(|arm| news.any(|entry| entry.solicited || arm == Arm::Any));
        self.armed.take_if(|_| is_due).map_or(Wake::No, |_| Wake::Now)
    }
}

fn check(steps: &[Step]) {
    let (cq, slots) = (Cq::new(2), [Rc::new(0), Rc::new(1)]);
    let mut oracle = Oracle { entries: VecDeque::new(), capacity: 2, armed: None };
    let mut tickets = [Vec::new(), Vec::new()];
    for (number, &step) in steps.iter().enumerate() {
        let (len, held) = (oracle.entries.len(), oracle.held());
        match step {
            Step::Push { owner, solicited } => {
                oracle.entries.push_back(Entry { number, owner, solicited });
                tickets[owner].push(cq.producer().next_ticket());
                assert_eq!(
                    cq.producer().push(number, solicited, || slots[owner].clone()),
                    oracle.tell(len..len + 1)
                );
            }
            Step::Poll(most) => {
                let (mut polled, wake) = (Vec::new(), oracle.tell(held..held + most));
                assert_eq!(cq.poll(most, |number| polled.push(number)), (most.min(len), wake));
                assert!(oracle.entries.drain(..most.min(len)).map(|entry| entry.number).eq(polled));
            }
            Step::Resize(capacity) if capacity < held => {
                assert_eq!(cq.resize(capacity), Err(TooSmall { held }))
            }
            Step::Resize(capacity) => {
                oracle.capacity = capacity;
                assert_eq!(cq.resize(capacity), Ok(oracle.tell(held..capacity)));
            }
            Step::Arm(arm) => {
                oracle.armed = oracle.armed.max(Some(arm));
                cq.arm(arm);
            }
            Step::Disarm => {
                oracle.armed = None;
                cq.disarm();
            }
            Step::Withdraw { owner } => {
                let waiting = oracle.entries.split_off(held);
                oracle.entries.extend(waiting.into_iter().filter(|entry| entry.owner != owner));
                assert_eq!(cq.withdraw(tickets[owner].clone()), len - oracle.entries.len());
            }
            Step::Discard { owner } => {
                let waiting = oracle.entries.split_off(held);
                oracle.entries.retain(|entry| entry.owner != owner);
                let kept = oracle.entries.len();
                oracle.entries.extend(waiting);
                assert_eq!(
                    cq.discard(tickets[owner].clone()),
                    (held - kept, oracle.tell(kept..oracle.capacity))
                );
            }
        }
        let holds: usize = slots.iter().map(|slots| Rc::strong_count(slots) - 1).sum();
        assert_eq!((cq.capacity(), holds), (oracle.capacity, oracle.entries.len() - oracle.held()));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn entries_holds_and_wake_ups_are_as_the_oracle_says(steps in steps()) {
        check(&steps);
    }
}

#[test]
fn moderation_holds_a_wake_up_until_the_count_the_expiry_or_a_full_queue() {
    let wakes = |capacity| {
        let cq = Cq::new(capacity);
        cq.moderate(3);
        cq.arm(Arm::Any);
        ([(); 3].map(|()| cq.producer().push((), false, || ())), cq.expire())
    };
    assert_eq!(wakes(8), ([Wake::Soon, Wake::No, Wake::Now], Wake::No));
    assert_eq!(wakes(2), ([Wake::Soon, Wake::Now, Wake::No], Wake::No));
}
