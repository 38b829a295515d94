//! The `incast` and `loaded` rows on TCP, with one connection and one thread in place of each QP.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use socket2::SockRef;

use super::{loaded_sample, window};
use crate::job::{Job, Part};
use crate::line::Line;
use crate::row::BULK_MESSAGE;
use crate::sample::Sample;

/// How often an idle receiver wakes to check for the end of the run.
const READ_TIMEOUT: Duration = Duration::from_millis(100);
/// A sender ends with a reset, which the link may lose. After this much silence it counts as gone.
const SILENCE: Duration = Duration::from_secs(1);

/// Waits for the receiver's start signal, and then sends until the receiver returns its sample.
pub fn incast_sender(part: Part) -> Result<Sample> {
    let stream = TcpStream::connect(part.server_address())?;
    let mut line = Line::new(stream.try_clone()?, part.job.time_limit())?;
    line.receive::<()>()?;
    flood(stream)?;
    line.receive()
}

pub fn incast_receiver(part: Part) -> Result<()> {
    let streams = accept(part, part.job.case.clients())?;
    thread::scope(|scope| {
        let threads =
            Vec::from_iter(streams.into_iter().map(|stream| scope.spawn(move || count(part.job, stream))));
        threads.into_iter().try_for_each(|thread| thread.join().map_err(|_| anyhow!("a thread panicked"))?)
    })
}

/// Times 8-byte requests on the first connection. Each reply holds the number of bytes that the bulk
/// connections have delivered.
pub fn loaded_client(part: Part, flows: u32) -> Result<Sample> {
    let mut small = TcpStream::connect(part.server_address())?;
    small.set_nodelay(true)?;
    let mut exchange = || {
        let mut word = [0; 8];
        small.write_all(&word).and_then(|()| small.read_exact(&mut word)).map(|()| u64::from_be_bytes(word))
    };
    let bulk =
        (0..flows).map(|_| TcpStream::connect(part.server_address())).collect::<io::Result<Vec<_>>>()?;
    // The first reply comes once the server has accepted them all.
    let mut last_of_warm_up = (exchange()?, Instant::now());
    bulk.into_iter().try_for_each(flood)?;

    let (window, mut latencies_us) = (window(part.job), Vec::new());
    loop {
        let (sent, delivered, now) = (Instant::now(), exchange()?, Instant::now());
        if now < window.start {
            last_of_warm_up = (delivered, now);
            continue;
        }
        latencies_us.push((now - sent).as_secs_f64() * 1e6);
        if now >= window.end {
            let (before, since) = last_of_warm_up;
            let rate = delivered.saturating_sub(before) as f64 / (now - since).as_secs_f64();
            return Ok(loaded_sample(part.job, latencies_us, rate));
        }
    }
}

pub fn loaded_server(part: Part, flows: u32) -> Result<()> {
    static DELIVERED: AtomicU64 = AtomicU64::new(0);
    let mut streams = accept(part, flows + 1)?.into_iter();
    let mut small = streams.next().context("no connection")?;
    small.set_nodelay(true)?;
    for mut stream in streams {
        thread::Builder::new().spawn(move || {
            let mut buffer = vec![0; BULK_MESSAGE as usize];
            while let Ok(count @ 1..) = stream.read(&mut buffer) {
                DELIVERED.fetch_add(count as u64, Relaxed);
            }
        })?;
    }
    while small.read_exact(&mut [0; 8]).is_ok() {
        small.write_all(&DELIVERED.load(Relaxed).to_be_bytes())?;
    }
    Ok(())
}

fn accept(part: Part, connections: u32) -> io::Result<Vec<TcpStream>> {
    let listener = TcpListener::bind(part.server_address())?;
    SockRef::from(&listener).listen(connections as i32)?;
    listener.incoming().take(connections as usize).collect()
}

/// Writes from another thread until the process ends.
fn flood(mut stream: TcpStream) -> io::Result<()> {
    // Discard unsent data at exit, so that it does not load the link during the next run.
    SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
    let message = vec![0; BULK_MESSAGE as usize];
    thread::Builder::new().spawn(move || while stream.write_all(&message).is_ok() {}).map(drop)
}

/// Tells a sender to start, counts the bytes that arrive in the measured interval, and sends it the sample.
fn count(job: Job, mut stream: TcpStream) -> Result<()> {
    let mut line = Line::new(stream.try_clone()?, READ_TIMEOUT)?;
    line.send(&())?;
    let (window, mut buffer, mut bytes) = (window(job), vec![0; BULK_MESSAGE as usize], 0);
    while Instant::now() < window.end {
        match stream.read(&mut buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            result => {
                let count = Some(result?).filter(|&count| count > 0).context("a sender hung up")?;
                bytes += if window.contains(&Instant::now()) { count } else { 0 };
            }
        }
    }
    line.send(&Sample::of_rate(bytes as f64 / f64::from(BULK_MESSAGE * job.seconds)))?;
    // Closing with data unread would reset the connection, perhaps before the sample has arrived.
    stream.set_read_timeout(Some(SILENCE))?;
    while stream.read(&mut buffer).is_ok_and(|count| count > 0) {}
    Ok(())
}
