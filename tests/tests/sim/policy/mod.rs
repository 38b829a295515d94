//! Checks the runtime's rules against threads that poll, wait, stall and vanish.

mod machine;

use machine::{Machine, TICK};
use rxe_core::{Instant, Interval};
use urxe_runtime::policy::{Idling, LONGEST_LEASE, WaitKind};

fn micros(count: u64) -> Interval {
    Interval::from_micros(count)
}

/// What a thread does for a while.
#[derive(Clone, Copy)]
enum Habit {
    Polls,
    /// Arms its CQ before every poll, and never sleeps.
    ArmsAndPolls,
    Waits(WaitKind),
    /// Sleeps in a call that the device does not see.
    WaitsElsewhere,
    OnlyPosts,
    Nothing,
}

struct Program {
    habit: Habit,
    /// The time between two of its calls.
    gap: Interval,
    next_call: Instant,
    next_habit: Instant,
}

/// Returns the longest that a packet or a post has waited. With `only_polls`, the background thread gets no CPU.
fn run(seed: u64, only_polls: bool) -> Interval {
    use Habit::*;
    let mut random = fastrand::Rng::with_seed(seed);
    let (threads, packet_gap) = (random.usize(1..=3), 1 << random.u32(2..11));
    let mut machine = Machine::new(threads);
    machine.background_has_cpu = !only_polls;
    let habits = [
        Polls,
        ArmsAndPolls,
        Waits(WaitKind::Channel),
        Waits(WaitKind::EventLoop),
        WaitsElsewhere,
        OnlyPosts,
        Nothing,
    ];
    let new = |_| Program { habit: Nothing, gap: TICK, next_call: machine.now, next_habit: machine.now };
    let mut programs: Vec<_> = (0..threads).map(new).collect();
    for _ in 0..100_000 {
        if random.u32(..packet_gap) == 0 {
            machine.packet_for(random.usize(..threads));
        }
        for (thread, program) in programs.iter_mut().enumerate() {
            if program.next_habit <= machine.now {
                machine.jump_out(thread);
                program.habit = habits[random.usize(..if only_polls { 2 } else { habits.len() })];
                program.gap = micros(1 << random.u32(..if only_polls { 5 } else { 11 }));
                program.next_habit = machine.now + micros(1 << random.u32(6..15));
            }
            if machine.now < program.next_call || !machine.is_running(thread) {
                continue;
            }
            program.next_call = machine.now + program.gap;
            match program.habit {
                Polls => _ = machine.poll(thread),
                ArmsAndPolls => {
                    machine.arm(thread);
                    machine.poll(thread);
                }
                Waits(_) | WaitsElsewhere if machine.read_event(thread) => {
                    machine.arm(thread);
                    machine.poll_empty(thread);
                }
                Waits(kind) => {
                    machine.wait(thread, kind);
                    continue;
                }
                OnlyPosts => {}
                WaitsElsewhere | Nothing => continue,
            }
            if random.u8(..4) == 0 {
                machine.post(thread, random.bool());
            }
        }
        machine.pass(TICK);
    }
    machine.longest_wait
}

#[test]
fn whatever_the_threads_do_no_packet_or_post_waits_longer_than_a_lease() {
    let waits: Vec<_> = (0..100).map(|seed| (run(seed, false), seed)).collect();
    let (longest, seed) = *waits.iter().max().unwrap();
    assert!(longest <= LONGEST_LEASE + TICK && longest > LONGEST_LEASE / 2, "{longest:?} with seed {seed}");
}

#[test]
fn threads_that_poll_never_need_the_background_thread() {
    for seed in 0..50 {
        assert!(run(seed, true) <= LONGEST_LEASE, "seed {seed}");
    }
}

#[test]
fn polls_between_naps_hold_nothing_up() {
    let mut machine = Machine::new(1);
    for _ in 0..5000 {
        machine.poll(0);
        machine.pass(TICK);
    }
    for nap in 0..1000 {
        machine.poll(0);
        machine.packet_for(0);
        machine.pass(micros(150 + nap));
        if nap == 20 {
            machine.longest_wait = Interval::ZERO;
        }
    }
    assert_eq!(machine.longest_wait, TICK);
}

/// A server gets `clients` requests at a time, and answers each. Returns the wakes and sends of the last 100 turns.
fn serve_requests(kind: WaitKind, clients: usize) -> (u32, u32) {
    let mut machine = Machine::new(1);
    for turn in 0..200 {
        if turn == 100 {
            (machine.wakes, machine.sends) = (0, 0);
        }
        machine.wait(0, kind);
        machine.pass(micros(30));
        (0..clients).for_each(|_| machine.packet_for(0));
        machine.pass(TICK);
        // Like Valkey, the server reads all events, and only then answers.
        for _ in 0..clients {
            assert!(machine.read_event(0));
            machine.arm(0);
            machine.poll_empty(0);
        }
        for _ in 0..clients {
            machine.poll_empty(0);
            machine.post(0, false);
            machine.pass(TICK);
        }
    }
    (machine.wakes, machine.sends)
}

#[test]
fn a_thread_that_blocks_on_a_channel_takes_its_packets_itself_and_answers_at_once() {
    assert_eq!(serve_requests(WaitKind::Channel, 1), (0, 100));
}

#[test]
fn an_event_loop_takes_its_packets_itself_and_its_posts_leave_together_at_its_next_wait() {
    assert_eq!([1, 50].map(|clients| serve_requests(WaitKind::EventLoop, clients)), [(0, 100); 2]);
}

#[test]
fn a_loop_whose_waits_are_unseen_sends_its_held_posts_itself_once_it_runs_out_of_events() {
    let mut machine = Machine::new(1);
    (0..10).for_each(|_| machine.packet_for(0));
    machine.poll_empty(0);
    machine.background_has_cpu = false;
    for _ in 0..9 {
        assert!(machine.read_event(0));
        machine.post(0, false);
        machine.poll_empty(0);
    }
    assert_eq!(machine.sends, 0);
    // The last event needs no reply.
    assert!(machine.read_event(0));
    machine.poll_empty(0);
    assert_eq!(machine.sends, 1);
}

#[test]
fn a_pollers_small_posts_leave_together_with_no_further_call() {
    let mut machine = Machine::new(1);
    for _ in 0..5000 {
        machine.poll(0);
        machine.packet_for(0);
        machine.pass(TICK);
    }
    (0..10).for_each(|post| machine.post(0, post > 0));
    assert_eq!(machine.sends, 1);
    machine.pass(LONGEST_LEASE);
    assert_eq!(machine.sends, 2);
}

#[test]
fn a_thread_that_keeps_leaving_its_lease_loses_little_by_it() {
    let (mut machine, start) = (Machine::new(1), Machine::new(1).now);
    for _ in 0..1000 {
        for _ in 0..40 {
            machine.poll(0);
            machine.pass(TICK);
        }
        // The thread spins on memory until a packet has been read for it.
        machine.packet_for(0);
        machine.pass(TICK);
        machine.packet_for(0);
        let mut packets = 0;
        while packets < 2 {
            machine.pass(TICK);
            packets += machine.take_events(0);
        }
    }
    assert!(machine.now.since(start) < micros(1000 * 42) * 5 / 4, "{:?}", machine.now.since(start));
}

/// How often a thread offers its CPU in 100 passes over `cqs` empty CQs, with `work` nanoseconds after each pass.
fn yields(cqs: usize, work: u64) -> usize {
    let (mut idling, mut now) = (Idling::NEW, Instant::default());
    let mut poll = |cq: usize| {
        let start = now + Interval::from_nanos(if cq == 0 { work } else { 50 });
        now = start + Interval::from_nanos(300);
        idling.poll(cq + 1, false, start..now)
    };
    (0..100 * cqs).filter(|count| poll(count % cqs)).count()
}

#[test]
fn a_poll_gives_up_the_cpu_only_if_its_thread_does_nothing_else() {
    assert_eq!([(1, 1000), (100, 1000), (1000, 100_000)].map(|(cqs, work)| yields(cqs, work)), [0; 3]);
    assert_eq!([yields(1, 50), yields(2, 50)], [3, 6]);
    assert!(yields(1000, 50) > 3000);
}
