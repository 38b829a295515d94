//! The hosts, queues and connections that a seed makes.

use std::net::IpAddr;

use fastrand::Rng;
use rxe_core::cm::Manager;

use super::connecting;
use super::mixed::Mixed;
use super::model::{Endpoint, Life, Owner, Queue, User, Watched};
use crate::network::Faults;
use crate::plain::{Habits, PlainHost};
use crate::shared::fixture::*;

pub struct World {
    pub rng: Rng,
    pub net: Net,
    pub faults: Faults,
    pub managers: Vec<Manager>,
    pub cqs: Vec<Watched>,
    pub queues: Vec<Queue>,
    pub ends: Vec<Endpoint>,
    /// The plain host's connections, if the seed has that host.
    pub mixed: Vec<Mixed>,
    pub group: IpAddr,
    /// The length of the longest message.
    pub longest: usize,
    /// The chance that an action which breaks something is carried out.
    pub malice: f32,
    pub delays_acks: bool,
    pub last_wr_id: u64,
    /// How much of the link's record has been read.
    pub record_read: usize,
    pub is_traced: bool,
}

/// Prints a step, if `SIM_TRACE` is set.
macro_rules! trace {
    ($world:expr, $($text:tt)+) => {
        if $world.is_traced {
            eprintln!("{:>12} {}", $world.net.now().as_nanos(), format_args!($($text)+));
        }
    };
}
pub(super) use trace;

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (hosts, ipv6) = (rng.u8(2..=3), rng.bool());
        let net = Net::seeded(seed, hosts, ipv6);
        let [loss, duplication, corruption, reordering, delay, marking] =
            [(); 6].map(|()| pick(&mut rng, &[0.0, 0.0, 0.0, 0.01, 0.05, 0.2]));
        let faults = Faults { loss, duplication, corruption, reordering, delay, marking };
        let faults = if rng.u8(..8) == 0 { Faults::default() } else { faults };
        net.set_faults(faults);
        let mut world = Self {
            faults,
            managers: (0..hosts.into())
                .map(|host| connecting::manager(net.host(host), rng.u128(..)))
                .collect(),
            cqs: Vec::new(),
            queues: Vec::new(),
            ends: Vec::new(),
            mixed: Vec::new(),
            group: if ipv6 { "ff0e::1" } else { "239.0.0.1" }.parse().unwrap(),
            longest: pick(&mut rng, &[64, 600, 600, 3000, 3000, 9000, 20_000]),
            malice: pick(&mut rng, &[0.0, 0.1, 0.5]),
            delays_acks: rng.bool(),
            last_wr_id: 0,
            record_read: 0,
            is_traced: std::env::var_os("SIM_TRACE").is_some(),
            rng,
            net,
        };
        trace!(world, "{faults:?}");
        (0..hosts.into()).for_each(|host| world.equip(host));
        (0..world.rng.usize(1..=4)).for_each(|_| world.add_pair());
        if world.rng.u8(..3) == 0 {
            world.add_plain_host();
        }
        world
    }

    fn add_plain_host(&mut self) {
        let habits = Habits::random(&mut self.rng);
        trace!(self, "the plain host has {habits:?}");
        let plain = PlainHost::join(&self.net, habits);
        for _ in 0..self.rng.usize(1..=2) {
            let host = self.rng.usize(..self.managers.len());
            self.mixed.push(Mixed::new(&self.net, host, &plain, self.longest, self.rng.fork()));
        }
    }

    /// Creates a host's CQs, an SRQ and two XRC SRQs.
    fn equip(&mut self, index: usize) {
        let host = self.net.host(index).clone();
        if self.delays_acks {
            host.adapter.allow_delayed_acks();
        }
        for _ in 0..self.rng.usize(1..=3) {
            let capacity = pick(&mut self.rng, &[1, 1, 2, 5, 64]);
            self.cqs.push(Watched { cq: host.cq(capacity), host: index, capacity, arms: 0, armed: None });
        }
        let depth = self.rng.u32(2..12);
        self.add_queue(Owner::Srq(host.srq(depth, 0)), index, depth);
        for cq in self.xrc_cqs(index) {
            let (srq, number) = host.xrc_srq(depth, &self.cqs[cq].cq);
            self.add_queue(Owner::Xrc(srq, number), index, depth);
        }
    }

    fn cqs_of(&self, host: usize) -> Vec<usize> {
        (0..self.cqs.len()).filter(|&cq| self.cqs[cq].host == host).collect()
    }

    fn xrc_cqs(&self, host: usize) -> [usize; 2] {
        let cqs = self.cqs_of(host);
        [cqs[0], cqs[cqs.len() - 1]]
    }

    fn add_queue(&mut self, owner: Owner, host: usize, depth: u32) -> usize {
        let (depth, (posted, ever_posted, users, has_lost_some)) = (depth as usize, Default::default());
        self.queues.push(Queue { owner, host, depth, posted, ever_posted, users, has_lost_some });
        self.queues.len() - 1
    }

    fn add_pair(&mut self) {
        use QpType::{Rc, Uc, Ud, XrcRecv, XrcSend};
        let rng = &mut self.rng;
        let setup = Setup {
            kind: pick(rng, &[Rc, Rc, Rc, Rc, Uc, Ud, XrcSend]),
            depth: pick(rng, &[1, 2, 5, 16, 40]),
            mtu: Mtu::from_code(pick(rng, &[1, 1, 1, 2, 3, 4, 5])).unwrap(),
            psn: if rng.bool() { rng.u32(..1 << 24) } else { (1 << 24) - rng.u32(1..40) },
            timeout: pick(rng, &[0, 15]),
            min_rnr_timer: rng.u8(8..20),
            rd_atomic: pick(rng, &[1, 2, 16]),
            ..RC
        };
        let first = self.ends.len();
        self.add_end(setup, first + 1);
        self.add_end(
            Setup { kind: if setup.kind == XrcSend { XrcRecv } else { setup.kind }, ..setup },
            first,
        );
        if setup.kind == Rc && self.rng.u8(..3) == 0 {
            self.connect_by_manager(first);
        } else {
            self.connect(first);
        }
    }

    fn add_end(&mut self, setup: Setup, peer: usize) {
        let (index, host) = (self.ends.len(), self.rng.usize(..self.managers.len()));
        let cqs = self.cqs_of(host);
        let (send_cq, recv_cq) = (pick(&mut self.rng, &cqs), pick(&mut self.rng, &cqs));
        // Each host's SRQ and XRC SRQs come first, in that order.
        let (shared, [first_cq, second_cq]) = (3 * host, self.xrc_cqs(host));
        let sources = match setup.kind {
            QpType::XrcSend => vec![],
            QpType::XrcRecv => vec![(shared + 1, first_cq), (shared + 2, second_cq)],
            _ if self.rng.u8(..3) == 0 => vec![(shared, recv_cq)],
            _ => vec![(self.add_queue(Owner::End(index), host, setup.depth), recv_cq)],
        };
        let srq = self.queues[shared].srq().filter(|_| sources == [(shared, recv_cq)]);
        let cqs = [&self.cqs[send_cq].cq, &self.cqs[recv_cq].cq];
        let qp = self.net.host(host).qp(setup.kind, cqs, srq, setup.capacity(), index as u64).unwrap();
        self.enrol(qp, host, setup, if setup.kind == QpType::Ud { index } else { peer }, send_cq, &sources);
    }

    /// Starts the model of a QP that is in reset. `sources` are its receive queues, each with its CQ.
    fn enrol(
        &mut self,
        qp: Qp,
        host: usize,
        setup: Setup,
        peer: usize,
        send_cq: usize,
        sources: &[(usize, usize)],
    ) {
        let (index, arena) = (self.ends.len(), 2 * self.longest);
        trace!(self, "end {index} is QP {} on host {host}, CQ {send_cq}, {sources:?}, {setup:?}", qp.qpn());
        for &(queue, cq) in sources {
            self.queues[queue].users.push(User { end: index, cq, latest: 0 });
        }
        self.ends.push(Endpoint {
            qpn: qp.qpn(),
            qp: Some(qp),
            host,
            setup,
            peer,
            life: Life::Connecting,
            send_cq,
            queues: sources.iter().map(|&(queue, _)| queue).collect(),
            requests: Vec::new(),
            ended: 0,
            next_psn: Psn::new(setup.psn),
            answered: None,
            is_excused: false,
            is_poisoned: false,
            in_group: false,
            arena: self.net.host(host).region_of(first_arena(arena), ALL_RIGHTS),
            shadow: first_arena(arena),
            fast_region: (self.net.host(host).fast_region(), false),
            comm_id: None,
            uses_manager: false,
        });
    }

    /// Takes the ends `first` and `first + 1` to RTS.
    fn connect(&mut self, first: usize) {
        for index in [first, first + 1] {
            let steps = self.steps(index);
            let end = &mut self.ends[index];
            let qp = end.qp.as_ref().unwrap();
            steps.iter().for_each(|step| qp.modify(step).unwrap());
            end.life = Life::Connected;
            end.in_group = end.setup.kind == QpType::Ud && self.rng.bool();
            if end.in_group {
                self.net.host(end.host).adapter.attach(qp.id, self.group).unwrap();
            }
        }
    }

    pub fn steps(&self, index: usize) -> [QpChange; 3] {
        let (end, peer) = (&self.ends[index], &self.ends[self.ends[index].peer]);
        end.setup.steps(self.net.host(peer.host).ip, peer.qpn)
    }

    /// Connects anew the QPs of two ends that have been reset, while their old packets may still be about.
    pub fn reconnect(&mut self, pair: [usize; 2]) {
        let first = self.ends.len();
        for (old, peer) in pair.into_iter().zip([first + 1, first]) {
            let Endpoint { host, setup, send_cq, .. } = self.ends[old];
            let mut sources = Vec::new();
            for queue in self.ends[old].queues.clone() {
                let (cq, is_shared) = (self.cq_of(queue, old), self.queues[queue].srq().is_some());
                let own = Owner::End(self.ends.len());
                sources.push((if is_shared { queue } else { self.add_queue(own, host, setup.depth) }, cq));
            }
            let qp = self.ends[old].qp.take().unwrap();
            self.enrol(qp, host, Setup { psn: setup.psn + (1 << 16), ..setup }, peer, send_cq, &sources);
        }
        self.connect(first);
    }

    /// Returns the CQ for the receives that `end` takes from `queue`.
    pub fn cq_of(&self, queue: usize, end: usize) -> usize {
        self.queues[queue].users.iter().find(|user| user.end == end).unwrap().cq
    }
}

pub fn first_arena(len: usize) -> Vec<u8> {
    noise(0, len)
}
