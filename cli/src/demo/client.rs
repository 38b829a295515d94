//! The demo's client, which drives the transfers and prints the results.

use std::io::{BufRead, BufReader, Write, stdout};
use std::process::{self, Child, Stdio};

use anyhow::{Context as _, Result, ensure};
use urxe::verbs::{Operation, Rkey};
use urxe::{Config, Connection, Context, Endpoint, Io, Options, RemoteAddress};

use super::{COMPLETIONS, LARGEST, SIZES, TIMEOUT, Transfer, finish, in_role};

/// How many sends are posted at a time.
const BURST: u64 = 100;
/// Pairs of (completions still due in a burst, the CQ capacity to change to at that point).
const RESIZES: [(u64, u32); 4] = [(75, 2), (50, 4), (25, 8), (1, 1)];

pub fn main() -> Result<()> {
    let config = Config::from_env()?;
    let context = Context::open(&config)?;
    let mut connection = Connection::new(&context, Options::default())?;
    let (mut server, peer, memory) = Server::start(connection.endpoint())?;
    connection.connect(peer)?;

    let (out, name) = (&mut stdout(), context.device().name());
    let io = if context.io() == Io::Uring { "io_uring" } else { "plain sockets" };
    writeln!(
        out,
        "{name}: RoCEv2 on {} port {}, MTU {}, {io}",
        peer.address,
        config.udp_port,
        peer.mtu.bytes()
    )?;
    let (ours, theirs) = (process::id(), server.0.id());
    writeln!(
        out,
        "process {ours} (QP {}) is connected to process {theirs} (QP {})\n",
        connection.endpoint().qpn,
        peer.qpn
    )?;

    let sizes = format!("{} sizes from 0 B to {} MiB", SIZES.len(), LARGEST >> 20);
    sends(&mut connection)?;
    writeln!(out, "ok  SEND        {sizes}, checked there and back")?;
    writes(&mut connection, memory)?;
    writeln!(out, "ok  RDMA WRITE  {sizes}, checked in the peer's memory")?;
    reads(&mut connection, RemoteAddress { addr: LARGEST as u64, ..memory })?;
    writeln!(out, "ok  RDMA READ   {sizes}, checked on arrival")?;
    // A strict device overruns a full CQ, as hardware does.
    let spare = if config.strict { BURST as u32 } else { 0 };
    let resizes = thousands(flood(&mut connection, spare)?);
    ensure!(server.0.wait()?.success(), "the server failed");

    let counters = context.counters()?;
    let (least, most) = (1 + spare, 8 + spare);
    let (count, stalls) = (thousands(COMPLETIONS), thousands(counters.cq_stalls));
    writeln!(
        out,
        "ok  tiny CQ     {count} completions through {least} to {most} entries, resized {resizes} times"
    )?;
    writeln!(out, "                {stalls} found it full and waited; none lost, doubled or out of order\n")?;
    writeln!(out, "To give any verbs program this device: urxe run -- PROGRAM")?;
    Ok(())
}

fn sends(connection: &mut Connection) -> Result<()> {
    for size in SIZES {
        let bytes = Transfer::Send.bytes(size);
        let echo = connection.recv(vec![0; LARGEST])?;
        connection.send(bytes.clone())?;
        Transfer::Send.check(&finish(connection, echo)?, &bytes)?;
    }
    Ok(())
}

fn writes(connection: &mut Connection, to: RemoteAddress) -> Result<()> {
    for size in SIZES {
        // The immediate data tells the server to check its memory, and its reply says that it has.
        let answer = connection.recv(Vec::new())?;
        connection.post(Operation::Write(to, Some(size as u32)), Transfer::Write.bytes(size))?;
        finish(connection, answer)?;
    }
    Ok(())
}

fn reads(connection: &mut Connection, from: RemoteAddress) -> Result<()> {
    let expected = Transfer::Read.bytes(LARGEST);
    for size in SIZES {
        let read = connection.read(from, vec![0; size])?;
        Transfer::Read.check(&finish(connection, read)?, &expected[..size])?;
    }
    Ok(())
}

/// Sends numbered messages, far more at a time than the CQ holds. Returns the number of CQ resizes.
fn flood(connection: &mut Connection, spare_entries: u32) -> Result<u64> {
    let mut resizes = 0;
    connection.resize_cq(1 + spare_entries)?;
    for first in (0..COMPLETIONS).step_by(BURST as usize) {
        let ids = (first..first + BURST).map(|number| connection.send(number.to_be_bytes()));
        for (id, to_come) in ids.collect::<Result<Vec<_>, _>>()?.into_iter().zip((0..BURST).rev()) {
            let completion = connection.wait(TIMEOUT)?;
            completion.bytes()?;
            ensure!(completion.id == id, "request {} completed in the place of {id}", completion.id);
            if let Some(&(_, entries)) = RESIZES.iter().find(|&&(when, _)| when == to_come) {
                connection.resize_cq(entries + spare_entries)?;
                resizes += 1;
            }
        }
    }
    ensure!(connection.poll()?.is_none(), "there was a completion too many");
    Ok(resizes)
}

fn thousands(number: u64) -> String {
    if number < 1000 {
        number.to_string()
    } else {
        format!("{},{:03}", thousands(number / 1000), number % 1000)
    }
}

/// The server process, which is killed if the client fails.
struct Server(Child);

impl Server {
    /// Starts the server. Also returns its endpoint and the address of its exposed memory.
    fn start(ours: Endpoint) -> Result<(Self, Endpoint, RemoteAddress)> {
        let child = in_role("server")?.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut server = Self(child.context("cannot start the server")?);
        writeln!(server.0.stdin.as_ref().expect("a pipe"), "{ours}")?;
        let mut line = String::new();
        BufReader::new(server.0.stdout.as_mut().expect("a pipe")).read_line(&mut line)?;
        let (endpoint, rkey) = line.trim().split_once(' ').context("the server did not start")?;
        Ok((server, endpoint.parse()?, RemoteAddress { addr: 0, rkey: Rkey(rkey.parse()?) }))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Both calls are harmless if the child has already been waited for.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
