//! Programs that do random things on a faulty link, watched by a model of what must come of them.
//!
//! A seed decides everything. After its steps the faults stop, and all work must finish.

mod actions;
mod checks;
mod connecting;
mod ending;
mod model;
mod requests;
mod world;

use std::ops::Range;
use std::time::Duration;

pub use connecting::offer;
use world::World;
pub use world::pick;

const STEPS: usize = 250;
/// Shorter than any QP's retries last, so that faults alone never break a connection.
const FAULTY_TIME: Duration = Duration::from_millis(800);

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
