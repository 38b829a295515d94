//! Programs that do random things on a faulty link, watched by a model of what must come of them.
//!
//! A seed decides everything. After its steps the faults stop, and all work must finish.

mod actions;
mod checks;
mod connecting;
mod ending;
mod mixed;
mod model;
mod requests;
mod world;

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

pub use connecting::offer;
use mixed::Mixed;
use world::World;
pub use world::pick;

use crate::network::{Bottleneck, Faults, Net};
use crate::plain::{Habits, PlainHost};

const STEPS: usize = 250;
/// Shorter than any QP's retries last, so that faults alone never break a connection.
const FAULTY_TIME: Duration = Duration::from_millis(800);
/// The longest time that an idle network runs between actions, so that idling does not use up
/// [`FAULTY_TIME`].
const LONGEST_PAUSE: Duration = Duration::from_millis(2);

/// Runs `test` on the seeds that `SIM_SEEDS` names (`7` or `0..1000`), or else on `usual`.
pub fn for_seeds(usual: Range<u64>, test: impl Fn(u64)) {
    let number = |text: &str| text.trim().parse().expect("SIM_SEEDS is a number, or a range such as 0..1000");
    let seeds = std::env::var("SIM_SEEDS").map_or(usual, |text| match text.split_once("..") {
        Some((start, end)) => number(start)..number(end),
        None => number(&text)..number(&text) + 1,
    });
    for seed in seeds {
        let _replay = Replay(seed);
        test(seed);
    }
}

struct Replay(u64);

impl Drop for Replay {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let (seed, thread) = (self.0, std::thread::current());
            let test = thread.name().unwrap_or_default();
            eprintln!("seed {seed} fails; replay it with");
            eprintln!("    SIM_SEEDS={seed} SIM_TRACE=1 cargo test -p urxe-tests --test sim {test}");
        }
    }
}

/// Prints the plain host's habits and all packets when a run ends, if `SIM_TRACE` is set.
struct PacketTrace(Net, Habits);

impl Drop for PacketTrace {
    fn drop(&mut self) {
        if std::env::var_os("SIM_TRACE").is_some() {
            eprintln!("the plain host has {:?}", self.1);
            for sent in self.0.record().iter() {
                eprintln!("{:>12} QP {} sent {:?}", sent.at.as_nanos(), sent.sender, sent.header);
            }
        }
    }
}

fn simulate(seed: u64) -> World {
    let mut world = World::new(seed);
    let end = world.net.now() + FAULTY_TIME;
    for _ in 0..STEPS {
        if world.net.now() < end {
            world.act(end);
        }
    }
    world.finish();
    world
}

#[test]
fn random_programs_keep_the_completion_contract() {
    for_seeds(0..5000, |seed| drop(simulate(seed)));
}

/// Connections to the plain host alone, with messages that are longer than either side's window.
#[test]
fn random_programs_get_the_right_data_to_and_from_a_plain_host() {
    for_seeds(0..300, |seed| {
        let mut rng = Rng::with_seed(seed);
        let net = Net::seeded(seed, 1, rng.bool());
        let [loss, duplication, reordering, delay] =
            [(); 4].map(|()| pick(&mut rng, &[0.0, 0.002, 0.02, 0.1]));
        net.set_faults(Faults { loss, duplication, reordering, delay: delay / 10.0, ..Faults::default() });
        if rng.bool() {
            net.set_bottleneck(Bottleneck { buffer: pick(&mut rng, &[100, u32::MAX]), ..Bottleneck::SLOW });
        }
        if rng.bool() {
            net.host(0).adapter.allow_delayed_acks();
        }
        let habits = Habits::random(&mut rng);
        let (plain, _trace) = (PlainHost::join(&net, habits), PacketTrace(net.clone(), habits));
        let longest = pick(&mut rng, &[3000, 20_000, 150_000]);
        let mut connections: Vec<_> =
            (0..rng.usize(1..=3)).map(|_| Mixed::new(&net, 0, &plain, longest, rng.fork())).collect();
        let end = net.now() + FAULTY_TIME;
        for _ in 0..STEPS {
            let index = rng.usize(..connections.len());
            connections[index].act();
            (0..pick(&mut rng, &[0, 1, 3, 20]))
                .for_each(|_| _ = net.step(end.min(net.now() + LONGEST_PAUSE)));
        }
        net.set_faults(Faults::default());
        net.until(|| connections.iter_mut().all(Mixed::finish));
    });
}

#[test]
fn a_seed_gives_the_same_packets_at_the_same_times() {
    for seed in 0..100 {
        let record = || format!("{:?}", simulate(seed).net.record());
        assert!(record() == record(), "seed {seed} does not replay");
    }
}

/// Otherwise the model might agree with the device only because nothing happens.
#[test]
fn random_programs_reach_the_rare_paths() {
    let mut unseen: Vec<_> = "duplicate_request out_of_seq_request rcvd_rnr_err rcvd_seq_err resent_pkts \
        loss_probes icrc_errors stray_pkts out_of_buffer cnp_handled cq_stalls discarded_wrs"
        .split(' ')
        .collect();
    for world in (0..300).map(simulate) {
        for (name, count) in world.net.host(0).counters().iter() {
            unseen.retain(|&other| count == 0 || other != name);
        }
    }
    assert_eq!(unseen, [""; 0]);
}
