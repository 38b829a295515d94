//! `valkey-benchmark` against `valkey-server`, which never ends by itself.

use std::net::TcpListener;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::job::Part;
use crate::line::Line;
use crate::os;
use crate::process::Group;

/// Keeps a run long enough to be accurate: `valkey-benchmark` times in whole milliseconds, and includes the
/// time to connect.
const LEAST_REQUESTS: u32 = 20_000;

/// The server's port, for both TCP and RDMA.
fn port(part: Part) -> u16 {
    part.port + 1
}

/// Serves until the clients have ended.
pub fn server(part: Part) -> Result<()> {
    let (directory, address, port) = (tempfile::tempdir()?, part.server.to_string(), port(part).to_string());
    let mut command = Command::new("valkey-server");
    command.args([
        "--protected-mode",
        "no",
        "--save",
        "",
        "--loglevel",
        "warning",
        "--bind",
        &address,
        "--port",
        &port,
    ]);
    if part.job.case.on.is_rdma() {
        command.args(["--rdma-bind", &address, "--rdma-port", &port]);
    }
    command.current_dir(&directory);
    let mut daemon = Group::new(part.job);
    daemon.start_listener(command, self::port(part))?;
    // The server answers a PING only once all its listeners, including RDMA's, are up.
    let mut ping = std::net::TcpStream::connect((part.server, self::port(part)))?;
    std::io::Write::write_all(&mut ping, b"PING\r\n")?;
    std::io::Read::read_exact(&mut ping, &mut [0; 7])
        .context("valkey-server has ended: it needs BUILD_RDMA=yes")?;
    Line::new(TcpListener::bind(part.server_address())?.accept()?.0, part.job.time_limit())?.receive()
}

/// Runs `valkey-benchmark`, whose output becomes this worker's.
pub fn clients(part: Part, clients: u32) -> Result<()> {
    let mut line = Line::connect(part.server_address(), part.job.time_limit())?;
    let (server, port, size) = (part.server, port(part), part.job.case.row.size());
    let requests = part.job.iterations.max(LEAST_REQUESTS);
    let arguments = format!("-h {server} -p {port} -t set -c {clients} -d {size} -n {requests} --csv");
    let mut command = Command::new("valkey-benchmark");
    os::end_with_us(command.args(arguments.split(' ')).args(part.job.case.on.is_rdma().then_some("--rdma")));
    let status = command.status().context("cannot start valkey-benchmark")?;
    ensure!(status.success(), "valkey-benchmark failed ({status})");
    line.send(&())
}
