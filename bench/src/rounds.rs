//! Runs every case once in each round, so that drift in the machine's speed affects all subjects alike.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};

use super::case::{Case, Subject};
use super::host::Host;
use super::inventory::Inventory;
use super::job::{Job, Tuning};
use super::link::relay::Relay;
use super::ratio::{self, Path, Ratio};
use super::remote::RemoteHost;
use super::report::{Measurement, Report};
use super::row::{MIB, Row, Transport};
use super::sample::Sample;
use super::{launch, os, table};

/// perftest refuses fewer iterations.
const MIN_ITERATIONS: u32 = 5;
/// A timed run does not count the message that each QP has in flight at its end. With this many messages on a
/// QP, the error is at most 5%.
const ENOUGH_MESSAGES: u32 = 20;

pub struct Plan {
    pub rows: Vec<Row>,
    pub subjects: Vec<Subject>,
    pub rounds: u32,
    pub seconds: u32,
}

pub struct Bench<'a> {
    host: Host,
    inventory: Inventory,
    peer: Option<RemoteHost>,
    path: Path<'a>,
    /// The relay of the emulated link, if it runs in this process.
    relay: Option<&'a Relay>,
}

impl Plan {
    fn ratios(&self, path: Path<'_>) -> Vec<Ratio> {
        let rows: BTreeSet<_> = self.rows.iter().collect();
        let ratios = rows.into_iter().flat_map(|&row| ratio::of(row, path));
        let is_wanted = |subject| self.subjects.contains(&subject);
        ratios.filter(|ratio| is_wanted(Subject::Urxe) && is_wanted(ratio.against.on)).collect()
    }

    /// The rows that were asked for, and what they are compared with.
    fn cases(&self, ratios: &[Ratio]) -> BTreeSet<Case> {
        let asked = self.rows.iter().flat_map(|&row| self.subjects.iter().map(move |&on| Case { row, on }));
        asked
            .filter(|case| case.on.can_run(case.row))
            .chain(ratios.iter().map(|ratio| ratio.against))
            .collect()
    }
}

impl<'a> Bench<'a> {
    pub fn new(
        host: Host,
        peer: Option<RemoteHost>,
        path: Path<'a>,
        relay: Option<&'a Relay>,
    ) -> Result<Self> {
        Ok(Self { inventory: Inventory::take(&host)?, host, peer, path, relay })
    }

    pub fn run(&self, plan: &Plan) -> Result<Report> {
        let ratios = plan.ratios(self.path);
        let mut notes = BTreeSet::from_iter(self.unequal_mtus());
        let mut results = Vec::new();
        for case in plan.cases(&ratios) {
            match self.obstacle(case) {
                Some(obstacle) => drop(notes.insert(format!("Not measured: {obstacle}."))),
                None => results.push(Measurement::new(case)),
            }
        }
        ensure!(
            !results.is_empty(),
            "nothing to run for these rows and subjects. {}",
            Vec::from_iter(notes).join(" ")
        );
        self.measure(plan, &mut results);

        let median = |case| results.iter().find(|result| result.case == case)?.median;
        Ok(Report {
            machine: self.inventory.machine.clone(),
            peer: self.peer.as_ref().map(|peer| peer.inventory.machine.clone()),
            guest: None,
            link: self.path.link().cloned(),
            two_guests: None,
            seconds: plan.seconds,
            notes: notes.into_iter().collect(),
            ratios: ratios.into_iter().map(|ratio| ratio.evaluate(median)).collect(),
            results,
        })
    }

    fn obstacle(&self, case: Case) -> Option<String> {
        let there = || Some(format!("on the peer, {}", self.peer.as_ref()?.inventory.obstacle(case)?));
        self.inventory.obstacle(case).or_else(there)
    }

    fn unequal_mtus(&self) -> Option<String> {
        let netdev = &self.host.kernel.as_ref()?.netdev;
        let (theirs, ours) = (os::mtu(netdev).ok()?, self.inventory.machine.mtu);
        (os::path_mtu(theirs) != os::path_mtu(ours)).then(|| {
            format!("Kernel rxe has a link MTU of {theirs} and urxe of {ours}: --netdev {netdev} makes them equal.")
        })
    }

    fn measure(&self, plan: &Plan, results: &mut [Measurement]) {
        // Most comparisons are between messages of one size, so those run close together.
        let mut results = Vec::from_iter(results);
        results.sort_by_key(|result| result.message_bytes);
        let count = results.len();
        for round in 1..=plan.rounds {
            for (index, result) in results.iter_mut().enumerate().filter(|(_, result)| result.error.is_none())
            {
                eprint!("Round {round}/{} [{:>3}/{count}] {:<32}", plan.rounds, index + 1, result.case);
                let sample = self.sample(result.case, plan.seconds, result.median);
                match &sample {
                    Ok(sample) => eprintln!("{}", table::headline(result.case.row, *sample)),
                    Err(error) => eprintln!("failed: {error:#}"),
                }
                result.add(sample);
            }
        }
    }

    fn sample(&self, case: Case, seconds: u32, earlier: Option<Sample>) -> Result<Sample> {
        let job = Job { case, seconds, iterations: 0, tuning: Tuning::new(case.row, self.path.link()) };
        let sample = if case.needs_iterations() { self.counted(job, earlier)? } else { self.timed(job)? };
        ensure!(
            sample.messages_per_s.is_normal(),
            "a rate of zero was reported: try more --seconds, or a quieter machine"
        );
        Ok(sample)
    }

    /// Runs a job for its set time. If too few messages complete, runs it again for a fixed count.
    fn timed(&self, job: Job) -> Result<Sample> {
        let sample = self.run_job(job)?;
        let messages = sample.messages_per_s * f64::from(job.seconds);
        match job.case.row.traffic() {
            Some(traffic)
                if traffic.transport == Transport::Rc
                    && !traffic.has_rival
                    && messages < f64::from(ENOUGH_MESSAGES * traffic.qps * traffic.pairs) =>
            {
                self.run_job(Job { iterations: (ENOUGH_MESSAGES / traffic.qps).max(MIN_ITERATIONS), ..job })
            }
            _ => Ok(sample),
        }
    }

    /// Runs a job for an iteration count, estimated from earlier rounds or from a short trial.
    fn counted(&self, job: Job, earlier: Option<Sample>) -> Result<Sample> {
        let case = job.case;
        let least = (4 * MIB / case.row.size()).clamp(ENOUGH_MESSAGES, 200);
        let trial = || self.run_job(Job { iterations: least, ..job });
        let rate = earlier.map_or_else(trial, Ok)?.messages_per_s / f64::from(case.clients());
        // A distribution of latency needs less time than a rate does.
        let duration = f64::from(job.seconds) / if case.row.is_latency() { 2.0 } else { 1.0 };
        self.run_job(Job {
            iterations: ((rate * duration) as u32).clamp(least, case.max_iterations()),
            ..job
        })
    }

    fn run_job(&self, job: Job) -> Result<Sample> {
        self.relay.inspect(|relay| relay.forget_resends());
        let (sample, cores) = match &self.peer {
            Some(peer) => self.run_with(peer, job)?,
            None => self.run_here(job)?,
        };
        // Leave CPU time out where the relay's or a rival flow's would be counted as the row's.
        let cores =
            cores.filter(|_| !job.case.row.is_latency() && !job.case.row.has_rival() && self.relay.is_none());
        Ok(Sample {
            cpu_s_per_gb: cores.map(|cores| cores / sample.gigabytes_per_s(job.case.row.size())),
            resent_per_lost: self.relay.and_then(Relay::resent_per_lost),
            ..sample
        })
    }

    /// Runs both ends on this host. Returns the sample, and how many cores were busy.
    fn run_here(&self, job: Job) -> Result<(Sample, Option<f64>)> {
        let mut servers = launch::servers(&self.host, job)?;
        let mut clients = launch::clients(&self.host, job, self.host.address)?;
        let cores = clients.watch(|| servers.is_running().map(drop).context("the server"))?;
        servers.watch(|| Ok(())).context("the server")?;
        let counting = if job.case.is_counted_by_server() { &mut servers } else { &mut clients };
        Ok((launch::sample(job, counting)?, cores))
    }

    fn run_with(&self, peer: &RemoteHost, job: Job) -> Result<(Sample, Option<f64>)> {
        let mut servers = peer.start_servers(job)?;
        let mut clients = launch::clients(&self.host, job, peer.ip())?;
        let here = clients.watch(|| Ok(()))?;
        let there: Option<f64> = servers.answered()?;
        let there = there.filter(|_| peer.inventory.boot_id != self.inventory.boot_id);
        let sample = match job.case.is_counted_by_server() {
            true => servers.answered()?,
            false => launch::sample(job, &mut clients)?,
        };
        Ok((sample, here.map(|here| here + there.unwrap_or(0.0))))
    }
}
