//! `iscsi-perf` reading from `tgtd`, which has to be configured after it starts and never ends by itself.

use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::host::find_program;
use crate::job::Part;
use crate::line::Line;
use crate::os;
use crate::process::Group;
use crate::row::ISCSI_BLOCK;

const TARGET: &str = "iqn.2001-04.org.example:target";
const INITIATOR: &str = "iqn.2001-04.org.example:initiator";
const DEPTH: u32 = 32;
/// tgtd 1.0.85 accepts no other port for iSER. This is an RDMA CM port, not a TCP one.
const ISER_PORT: u16 = 3260;

/// Returns the transport's name, which both programs understand, and its port.
fn transport(part: Part) -> (&'static str, u16) {
    if part.job.case.on.is_rdma() { ("iser", ISER_PORT) } else { ("iscsi", tcp_port(part)) }
}

fn tcp_port(part: Part) -> u16 {
    part.port + 1
}

/// Serves a disk that stores nothing, so that only the transport is measured, until the initiator has ended.
pub fn target(part: Part) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let program = |name: &str| -> Result<Command> {
        let mut command = Command::new(find_program(name).with_context(|| format!("{name} is missing"))?);
        command.env("TGT_IPC_SOCKET", directory.path().join("control"));
        Ok(command)
    };
    let (mut daemon, mut tgtd) = (Group::new(part.job), program("tgtd")?);
    let portal = format!("portal={}:{}", part.server, tcp_port(part));
    tgtd.args(["--foreground", "--iscsi", &portal, "--iser", "pool_sz_mb=128"]);
    daemon.start_listener(tgtd, tcp_port(part))?;
    daemon.wait_until(|| UnixStream::connect(directory.path().join("control.0")).is_ok())?;

    for step in [
        &format!("--op new --mode target --targetname {TARGET}"),
        "--op new --mode logicalunit --lun 1 --bstype null --backing-store /dev/null",
        "--op bind --mode target --initiator-address ALL",
        &format!("--op bind --mode target --initiator-name {INITIATOR}"),
    ] {
        let output = program("tgtadm")?
            .args(["--lld", transport(part).0, "--tid", "1"])
            .args(step.split(' '))
            .output()?;
        ensure!(output.status.success(), "tgtadm {step}: {}", String::from_utf8_lossy(&output.stderr));
    }
    Line::new(TcpListener::bind(part.server_address())?.accept()?.0, part.job.time_limit())?.receive()
}

/// Runs `iscsi-perf`, whose output becomes this worker's.
pub fn initiator(part: Part) -> Result<()> {
    let mut line = Line::connect(part.server_address(), part.job.time_limit())?;
    let ((scheme, port), blocks) = (transport(part), part.job.case.row.size() / ISCSI_BLOCK);
    let (server, seconds) = (part.server, part.job.seconds + part.job.tuning.warm_up);
    let arguments =
        format!("-i {INITIATOR} -m {DEPTH} -b {blocks} -t {seconds} {scheme}://{server}:{port}/{TARGET}/1");
    let mut command = Command::new("iscsi-perf");
    os::end_with_us(command.args(arguments.split(' ')));
    let status = command.status().context("cannot start iscsi-perf")?;
    ensure!(status.success(), "iscsi-perf failed ({status})");
    line.send(&())
}
