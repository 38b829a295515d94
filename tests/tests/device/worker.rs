//! A process that keeps one connection under load, checks its data, and answers questions about it.

use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{io, iter, thread};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use urxe::verbs::{Context, Qpn, RemoteAddress, Rkey};
use urxe_tests::{Link, Process, Signal};

use crate::isolation::itself;
use crate::shared::fixture::*;

const CHUNK: usize = 32 << 10;

/// The test's handle on a worker process.
pub struct Worker {
    process: Process,
    asked: u32,
}

impl Worker {
    pub fn start(host: &urxe_tests::Host, io: &str) -> Self {
        let netdev = if host.netdev() == Link::NETDEV { Link::NETDEV } else { "" };
        let program = itself(host, io).env("URXE_NETDEV", netdev).limit(Duration::from_secs(120));
        let mut worker = Self { process: program.spawn(), asked: 0 };
        worker.ask("address");
        worker
    }

    /// Connects two workers so that each puts load on the other, with this `timeout` on their QPs.
    pub fn connect(mut workers: [Self; 2], timeout: u8) -> [Self; 2] {
        let addresses = workers.each_mut().map(|worker| worker.ask("address"));
        for (worker, peer) in workers.iter_mut().zip(addresses.iter().rev()) {
            worker.ask(&format!("connect {peer} {timeout}"));
        }
        workers.iter_mut().for_each(|worker| _ = worker.ask("load"));
        workers.iter_mut().for_each(Self::works);
        workers
    }

    #[track_caller]
    pub fn ask(&mut self, question: &str) -> String {
        self.asked += 1;
        self.process.tell(question);
        self.process.wait_for(&format!(" ends {}\n", self.asked));
        let output = self.process.stderr();
        output.rsplit_once("answer: ").unwrap().1.split_once(" ends ").unwrap().0.into()
    }

    #[track_caller]
    pub fn works(&mut self) {
        assert_eq!(self.ask("work"), "Success");
    }

    pub fn signal(&self, signal: Signal) {
        self.process.signal(signal);
    }
}

struct Load {
    end: End,
    rounds: AtomicU64,
    failure: OnceLock<Status>,
}

/// The worker process's main loop. Runs until its input is closed.
pub fn serve() {
    let net = Net::of(1);
    let end = End::new(&net, 0, Setup { memory: 3 * CHUNK, ..RC });
    let load = Arc::new(Load { end, rounds: AtomicU64::new(0), failure: OnceLock::new() });
    let (Load { end, rounds, failure }, mut peer, mut files) = (&*load, RemoteAddress::default(), Vec::new());
    for (number, line) in (1..).zip(io::stdin().lines().map(Result::unwrap)) {
        let mut answer = String::new();
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["address"] => {
                let RemoteAddress { addr, rkey } = end.memory.remote(2 * CHUNK as u64);
                answer = format!("{} {} {addr} {}", end.host.ip, end.qp.qpn().get(), rkey.0);
            }
            ["connect", ip, qpn, addr, rkey, timeout] => {
                peer = RemoteAddress { addr: addr.parse().unwrap(), rkey: Rkey(rkey.parse().unwrap()) };
                let setup = Setup { timeout: timeout.parse().unwrap(), ..RC };
                let steps = setup.steps(ip.parse().unwrap(), Qpn::new(qpn.parse().unwrap()));
                steps.iter().for_each(|step| end.qp.modify(step).unwrap());
            }
            ["load"] => {
                let load = load.clone();
                thread::spawn(move || load.run(peer));
            }
            ["work"] => {
                let goal = rounds.load(Relaxed) + 20;
                watch(|| rounds.load(Relaxed) >= goal || failure.get().is_some());
                answer = format!("{:?}", failure.get().unwrap_or(&Success));
            }
            ["fail"] => answer = format!("{:?}", failure.wait()),
            ["stall"] => {
                let probes = || end.host.context.counters().unwrap().loss_probes;
                let goal = probes() + 3;
                watch(|| probes() >= goal);
            }
            ["event", kind] => watch(|| {
                iter::from_fn(|| end.host.context.next_event().ok())
                    .any(|event| format!("{:?}", event.kind) == kind)
            }),
            ["exhaust"] => {
                setrlimit(Resource::Nofile, Rlimit { current: Some(200), ..getrlimit(Resource::Nofile) })
                    .unwrap();
                files.extend(iter::from_fn(|| File::open("/dev/null").ok()));
            }
            ["release"] => files.clear(),
            ["open"] => {
                let opened = Context::open(&urxe::Config::default()).map(drop);
                let results = [opened, end.host.context.create_channel().map(drop)];
                answer = format!("{:?}", results.map(|result| result.err().map_or(0, |error| error.errno())));
            }
            _ => panic!("{line} is no question"),
        }
        eprintln!("answer: {answer} ends {number}");
    }
}

fn watch(mut condition: impl FnMut() -> bool) {
    while !condition() {
        thread::sleep(Duration::from_millis(1));
    }
}

impl Load {
    /// Writes and reads back until a request fails.
    fn run(&self, peer: RemoteAddress) {
        let end = &self.end;
        for round in 0.. {
            let data = noise(round, CHUNK);
            end.memory.write(0, &data);
            (0..3).for_each(|wr_id| end.post(wr_id, Operation::Write(peer, None), CHUNK as u32));
            let back = [end.memory.sge(CHUNK as u64, CHUNK as u32)];
            end.qp.post_send(SendWr::new(3, Operation::Read(peer), &back)).unwrap();
            let outcomes = end.sent(4);
            if let Some(&(first, status)) = outcomes.iter().find(|(_, status)| *status != Success) {
                assert_eq!(
                    outcomes,
                    [all(0..first, Success), vec![(first, status)], all(first + 1..4, Flushed)].concat()
                );
                return self.failure.set(status).unwrap();
            }
            assert!(outcomes == all(0..4, Success) && end.memory.read(CHUNK, CHUNK) == data);
            self.rounds.fetch_add(1, Relaxed);
        }
    }
}
