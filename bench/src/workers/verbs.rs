//! The rows that perftest cannot do, written on the verbs of the `urxe` crate.

use std::net::{IpAddr, TcpListener};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use urxe::Config;
use urxe::verbs::{
    Access, AddressVector, Buffer, Completion, Context, Cq, MemoryRegion, Operation, Pd, Psn, Qp, QpCapacity,
    QpChange, QpInit, QpState, QpType, Qpn, RemoteAddress, Rkey, SendWr, Status,
};

use crate::job::{Part, Tuning};
use crate::line::Line;
use crate::procfs::read;
use crate::row::{LARGE_CQ, Row};
use crate::sample::Sample;

const IPV4_GID: u8 = 1;
pub const ACCESS: Access = Access::LOCAL_WRITE.union(Access::REMOTE_WRITE).union(Access::REMOTE_READ);
/// Requests in flight, and completions taken in one poll: perftest's defaults.
const DEPTH: u32 = 128;
pub const POLL_BATCH: usize = 16;
/// The messages that are written, and then read back, at once.
const CHECKED_MESSAGES: u32 = 16;

/// The connection details that the two ends exchange.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Address {
    ip: IpAddr,
    qpn: u32,
    buffer: u64,
    rkey: u32,
}

/// A QP with its own CQ and memory.
struct End {
    qp: Qp,
    cq: Cq,
    buffer: Buffer,
    region: MemoryRegion,
    /// The size of a message.
    size: u32,
}

impl End {
    fn new(pd: &Pd, row: Row) -> Result<Self> {
        let cq =
            pd.context().create_cq(if let Row::Cq(entries) = row { entries } else { LARGE_CQ }, None, 0)?;
        let buffer = Buffer::new((CHECKED_MESSAGES * row.size()) as usize)?;
        let region = pd.register(&buffer, ACCESS)?;
        Ok(Self { qp: create_qp(pd, &cq, DEPTH)?, cq, buffer, region, size: row.size() })
    }

    fn address(&self) -> Result<Address> {
        let RemoteAddress { addr: buffer, rkey: Rkey(rkey) } = self.region.remote(0);
        Ok(Address { ip: own_ip(self.qp.context())?, qpn: self.qp.qpn().get(), buffer, rkey })
    }

    fn connect(&self, peer: Address, tuning: Tuning) -> Result<Address> {
        connect(&self.qp, peer.ip, Qpn::new(peer.qpn), tuning).map(|()| peer)
    }

    /// Posts a request for message number `place`, which has the same offset in the local and remote buffers.
    fn post(&self, peer: Address, place: u32, operation: fn(RemoteAddress) -> Operation) -> Result<()> {
        let offset = u64::from(place * self.size);
        let remote = RemoteAddress { addr: peer.buffer.wrapping_add(offset), rkey: Rkey(peer.rkey) };
        Ok(self.qp.post_send(SendWr::new(0, operation(remote), &[self.region.sge(offset, self.size)]))?)
    }

    fn poll(&self) -> Result<u32> {
        let mut completions = [Completion::default(); POLL_BATCH];
        let completions = self.cq.poll(&mut completions)?;
        for Completion { status, kind, .. } in completions {
            ensure!(*status == Status::Success, "a {kind:?} completed with {status:?}");
        }
        Ok(completions.len() as u32)
    }

    fn wait_for(&self, mut count: u32) -> Result<()> {
        while count > 0 {
            count -= self.poll()?;
        }
        Ok(())
    }

    /// Keeps the send queue full of signaled writes, and returns their rate.
    fn flood(&self, peer: Address, duration: Duration) -> Result<f64> {
        let (start, mut in_flight, mut completed) = (Instant::now(), 0, 0);
        while start.elapsed() < duration {
            (in_flight..DEPTH).try_for_each(|_| self.post(peer, 0, write))?;
            let count = self.poll()?;
            (in_flight, completed) = (DEPTH - count, completed + u64::from(count));
        }
        let rate = completed as f64 / start.elapsed().as_secs_f64();
        self.wait_for(in_flight).map(|()| rate)
    }

    /// Writes new random bytes, reads them back into a cleared buffer and compares, again and again.
    fn write_and_check(&self, peer: Address, duration: Duration) -> Result<f64> {
        let zeros = vec![0; self.buffer.len()];
        let (mut written, mut read_back) = (zeros.clone(), zeros.clone());
        let (start, mut completed) = (Instant::now(), 0);
        let mut transfer = |contents: &[u8], operation| {
            self.buffer.write(0, contents)?;
            (0..CHECKED_MESSAGES).try_for_each(|place| self.post(peer, place, operation))?;
            completed += CHECKED_MESSAGES;
            self.wait_for(CHECKED_MESSAGES)
        };
        while start.elapsed() < duration {
            fastrand::fill(&mut written);
            transfer(&written, write)?;
            transfer(&zeros, Operation::Read)?;
            self.buffer.read(0, &mut read_back)?;
            ensure!(read_back == written, "the data read back is not the data written");
        }
        Ok(f64::from(completed) / start.elapsed().as_secs_f64())
    }
}

pub fn client(part: Part) -> Result<Sample> {
    let (row, duration) = (part.job.case.row, part.job.duration());
    let pd = Context::open(&Config::from_env()?)?.create_pd()?;
    if let Row::Threads(threads) = row {
        return flood_from_threads(&pd, threads, duration).map(Sample::of_rate);
    }
    let end = End::new(&pd, row)?;
    let before = resident_bytes()?;
    let idle = idle_qps(&pd, row)?;
    let bytes_per_qp = (!idle.is_empty()).then_some((resident_bytes()? - before) / idle.len() as f64);

    let mut line = Line::connect(part.server_address(), part.job.time_limit())?;
    line.send(&end.address()?)?;
    let peer = end.connect(line.receive()?, part.job.tuning)?;
    let rate = match row {
        Row::Checked(_) => end.write_and_check(peer, duration)?,
        _ => end.flood(peer, duration)?,
    };
    line.send(&())?;
    Ok(Sample { bytes_per_qp, ..Sample::of_rate(rate) })
}

/// Creates a QP and a buffer for each client, and calls no verb while the clients work.
pub fn server(part: Part) -> Result<()> {
    let case = part.job.case;
    let pd = Context::open(&Config::from_env()?)?.create_pd()?;
    let _idle = idle_qps(&pd, case.row)?;
    let listener = TcpListener::bind(part.server_address())?;
    let mut clients = Vec::new();
    for _ in 0..case.clients() {
        let (mut line, end) =
            (Line::new(listener.accept()?.0, part.job.time_limit())?, End::new(&pd, case.row)?);
        end.connect(line.receive()?, part.job.tuning)?;
        clients.push((line, end));
    }
    // Clients start when they get their address, so send these only after all have connected.
    clients.iter_mut().try_for_each(|(line, end)| line.send(&end.address()?))?;
    clients.iter_mut().try_for_each(|(line, _)| line.receive())
}

/// Each thread has both ends of its connection, so that two threads need only two cores.
fn flood_from_threads(pd: &Pd, threads: u32, duration: Duration) -> Result<f64> {
    let flood = || {
        let (from, to) = (End::new(pd, Row::Threads(threads))?, End::new(pd, Row::Threads(threads))?);
        to.connect(from.address()?, Tuning::default())?;
        from.flood(from.connect(to.address()?, Tuning::default())?, duration)
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..threads).map(|_| scope.spawn(flood)).collect();
        threads.into_iter().map(|thread| thread.join().map_err(|_| anyhow!("a thread panicked"))?).sum()
    })
}

/// Creates the idle QPs of an `idle` row: in RTS, connected to themselves, with the smallest queues.
fn idle_qps(pd: &Pd, row: Row) -> Result<Vec<Qp>> {
    let Row::Idle(count) = row else { return Ok(Vec::new()) };
    let (cq, ip) = (pd.context().create_cq(1, None, 0)?, own_ip(pd.context())?);
    (0..count)
        .map(|_| {
            create_qp(pd, &cq, 1).and_then(|qp| connect(&qp, ip, qp.qpn(), Tuning::default()).map(|()| qp))
        })
        .collect()
}

pub fn create_qp(pd: &Pd, cq: &Cq, depth: u32) -> Result<Qp> {
    let capacity = QpCapacity {
        max_send_wr: depth,
        max_recv_wr: 1,
        max_send_sge: 1,
        max_recv_sge: 1,
        max_inline_data: 0,
    };
    Ok(pd.create_qp(&QpInit::new(QpType::Rc, cq, capacity))?)
}

/// Moves a QP to RTS, with perftest's retry counts.
pub fn connect(qp: &Qp, ip: IpAddr, qpn: Qpn, tuning: Tuning) -> Result<()> {
    let (psn, mtu) = (Psn::new(0), qp.context().port()?.active_mtu);
    qp.modify(&QpChange::to(QpState::Init).pkey_index(0).port(1).access(ACCESS))?;
    let path =
        QpChange::to(QpState::Rtr).address(AddressVector::new(ip, IPV4_GID)).path_mtu(mtu).dest_qpn(qpn);
    qp.modify(&path.rq_psn(psn).max_dest_rd_atomic(16).min_rnr_timer(12))?;
    let timers = QpChange::to(QpState::Rts).timeout(tuning.ack_timeout).retry_count(7).rnr_retry(7);
    Ok(qp.modify(&timers.sq_psn(psn).max_rd_atomic(16))?)
}

fn write(remote: RemoteAddress) -> Operation {
    Operation::Write(remote, None)
}

pub fn own_ip(context: &Context) -> Result<IpAddr> {
    context.port()?.gids.get(usize::from(IPV4_GID)).copied().context("the device has no IPv4 address")
}

fn resident_bytes() -> Result<f64> {
    let pages: f64 = read("/proc/self/statm").split(' ').nth(1).context("no /proc/self/statm")?.parse()?;
    Ok(pages * rustix::param::page_size() as f64)
}
