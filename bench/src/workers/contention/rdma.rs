//! The `incast` and `loaded` rows, written on the verbs of the `urxe` crate.

use std::net::{IpAddr, TcpListener};
use std::time::Instant;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use urxe::Config;
use urxe::verbs::{
    Buffer, Completion, CompletionChannel, Context, Cq, MemoryRegion, Operation, Qp, Qpn, RemoteAddress,
    Rkey, SendWr, Status,
};

use super::{loaded_sample, window};
use crate::job::{Job, Part};
use crate::line::Line;
use crate::row::{BULK_MESSAGE, Row};
use crate::sample::Sample;
use crate::workers::verbs::{ACCESS, POLL_BATCH, connect, create_qp, own_ip};

/// The writes kept posted on each QP, by an `incast` sender and by the bulk QPs of `loaded`.
const INCAST_DEPTH: u32 = 32;
const LOADED_DEPTH: u32 = 2;

/// The connection details that the two ends exchange.
#[derive(Serialize, Deserialize)]
struct Address {
    ip: IpAddr,
    qpns: Vec<u32>,
    buffer: u64,
    rkey: u32,
}

/// QPs that share a CQ and one message's worth of memory.
struct End {
    qps: Vec<Qp>,
    cq: Cq,
    channel: CompletionChannel,
    region: MemoryRegion,
    _buffer: Buffer,
}

impl End {
    fn new(context: &Context, row: Row) -> Result<Self> {
        let (count, depth) =
            if let Row::Loaded(bulk) = row { (bulk + 1, LOADED_DEPTH) } else { (1, INCAST_DEPTH) };
        let (pd, channel) = (context.create_pd()?, context.create_channel()?);
        let (cq, buffer) =
            (context.create_cq(count * depth, Some(&channel), 0)?, Buffer::new(BULK_MESSAGE as usize)?);
        let qps = (0..count).map(|_| create_qp(&pd, &cq, depth)).collect::<Result<_>>()?;
        Ok(Self { qps, cq, channel, region: pd.register(&buffer, ACCESS)?, _buffer: buffer })
    }

    fn address(&self, context: &Context) -> Result<Address> {
        let RemoteAddress { addr: buffer, rkey: Rkey(rkey) } = self.region.remote(0);
        Ok(Address {
            ip: own_ip(context)?,
            qpns: self.qps.iter().map(|qp| qp.qpn().get()).collect(),
            buffer,
            rkey,
        })
    }

    fn connect(&self, peer: &Address, job: Job) -> Result<()> {
        let mut pairs = self.qps.iter().zip(&peer.qpns);
        pairs.try_for_each(|(qp, &qpn)| connect(qp, peer.ip, Qpn::new(qpn), job.tuning))
    }

    /// Posts a write whose `wr_id` is the index of its QP.
    fn write(&self, qp: usize, size: u32, peer: &Address) -> Result<()> {
        let write = Operation::Write(RemoteAddress { addr: peer.buffer, rkey: Rkey(peer.rkey) }, None);
        Ok(self.qps[qp].post_send(SendWr::new(qp as u64, write, &[self.region.sge(0, size)]))?)
    }

    fn wait<'a>(&self, room: &'a mut [Completion]) -> Result<&'a [Completion]> {
        let mut is_armed = false;
        loop {
            match self.cq.poll(room)?.len() {
                0 if is_armed => drop(self.channel.next_event()?),
                0 => self.cq.arm(false)?,
                count => return Ok(&room[..count]),
            }
            is_armed = !is_armed;
        }
    }

    /// Posts a new write for each that completes. Returns the rate of bulk messages, and the latency in
    /// microseconds of each write on the `small` QP.
    fn load(&self, peer: &Address, job: Job, depth: u32, small: Option<usize>) -> Result<(f64, Vec<f64>)> {
        let (window, mut room) = (window(job), [Completion::default(); POLL_BATCH]);
        let size = |qp| if Some(qp) == small { job.case.row.size() } else { BULK_MESSAGE };
        for qp in 0..self.qps.len() {
            (0..if Some(qp) == small { 1 } else { depth })
                .try_for_each(|_| self.write(qp, size(qp), peer))?;
        }
        let (mut bulk, mut latencies_us, mut small_posted) = (0, Vec::new(), Some(Instant::now()));
        while Instant::now() < window.end || small.and(small_posted).is_some() {
            for completion in self.wait(&mut room)? {
                ensure!(completion.status == Status::Success, "a QP failed with {:?}", completion.status);
                let (qp, now) = (completion.wr_id as usize, Instant::now());
                if Some(qp) != small {
                    bulk += u32::from(window.contains(&now));
                } else if let Some(posted) = small_posted.take() {
                    latencies_us.extend((now >= window.start).then(|| (now - posted).as_secs_f64() * 1e6));
                    if now >= window.end {
                        continue;
                    }
                    small_posted = Some(now);
                }
                self.write(qp, size(qp), peer)?;
            }
        }
        Ok((f64::from(bulk) / f64::from(job.seconds), latencies_us))
    }
}

pub fn client(part: Part) -> Result<Sample> {
    let job = part.job;
    let context = Context::open(&Config::from_env()?)?;
    let end = End::new(&context, job.case.row)?;
    let mut line = Line::connect(part.server_address(), job.time_limit())?;
    line.send(&end.address(&context)?)?;
    let peer = line.receive()?;
    end.connect(&peer, job)?;
    let sample = if let Row::Loaded(bulk_qps) = job.case.row {
        let (bulk, latencies_us) = end.load(&peer, job, LOADED_DEPTH, Some(bulk_qps as usize))?;
        loaded_sample(job, latencies_us, bulk * f64::from(BULK_MESSAGE))
    } else {
        Sample::of_rate(end.load(&peer, job, INCAST_DEPTH, None)?.0)
    };
    line.send(&()).map(|()| sample)
}

/// Starts all clients together, and calls no verb while they work.
pub fn server(part: Part) -> Result<()> {
    let job = part.job;
    let context = Context::open(&Config::from_env()?)?;
    let mut clients = Vec::new();
    for stream in TcpListener::bind(part.server_address())?.incoming().take(job.case.clients() as usize) {
        let (mut line, end) = (Line::new(stream?, job.time_limit())?, End::new(&context, job.case.row)?);
        end.connect(&line.receive()?, job)?;
        clients.push((line, end));
    }
    clients.iter_mut().try_for_each(|(line, end)| line.send(&end.address(&context)?))?;
    clients.iter_mut().try_for_each(|(line, _)| line.receive())
}
