//! The command line and environment of each process of a job.

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result};

use super::case::{Program, Subject};
use super::host::Host;
use super::job::{Job, Part, Tuning};
use super::row::{Operation, Row, Traffic};

/// The limit on messages in flight over all QPs. perftest uses one CQ for all its send queues, and kernel rxe
/// limits a CQ's size.
const MAX_IN_FLIGHT: u32 = 16384;

pub type PreloadList = fn() -> Result<OsString>;

/// Returns the value for `LD_PRELOAD`. This is a function because the executable embeds the library, and
/// writes it to disk on first use.
pub static PRELOAD_LIST: OnceLock<PreloadList> = OnceLock::new();

pub fn of(part: Part, host: &Host) -> Result<Command> {
    let case = part.job.case;
    let mut command = match case.on {
        Subject::Baseline => on_baseline(part, host)?,
        _ => program(part, host)?,
    };
    let variables = host.device_variables(case.on);
    match case.on {
        Subject::Urxe | Subject::Sockets => {
            command.envs(variables).env("LD_PRELOAD", PRELOAD_LIST.get().context("no library to preload")?()?)
        }
        Subject::Baseline => command.envs(variables),
        _ => &mut command,
    };
    command.envs(case.row.fault().map(|fault| ("URXE_FAULT", fault.spec())));
    Ok(command)
}

/// The competing TCP flow of a `-rival` row. perftest keeps sending for one warm-up period after its
/// measurement. This flow is extended to match, so that each is measured only while the other runs.
pub fn rival(mut part: Part) -> Command {
    part.job.seconds += part.job.tuning.warm_up;
    let is_read = part.job.case.row.traffic().is_some_and(|traffic| traffic.operation == Operation::Read);
    let mut command = iperf(part);
    command.args((is_read && !part.is_server).then_some("--reverse"));
    command
}

fn program(part: Part, host: &Host) -> Result<Command> {
    match part.job.case.program() {
        Program::Perftest(traffic) => perftest(part, traffic, host),
        Program::Iperf => Ok(iperf(part)),
        Program::Ucx => ucx(part, host),
        Program::Fabric => Ok(fabric(part, host)),
        Program::Qperf => Ok(qperf(part)),
        Program::Mooncake(operation) => mooncake(part, operation, host),
        Program::Iscsi | Program::Valkey | Program::Worker => worker(&env::current_exe()?, part, host),
    }
}

/// Runs a part on the baseline executable. Rows that use the Rust API run the baseline's own worker. All
/// others run under the baseline's `urxe run`, which preloads its library.
fn on_baseline(mut part: Part, host: &Host) -> Result<Command> {
    let baseline = host.baseline.as_ref().context("no --baseline")?;
    if matches!(
        part.job.case.row,
        Row::Idle(_) | Row::Cq(_) | Row::Threads(_) | Row::Checked(_) | Row::Incast(_) | Row::Loaded(_)
    ) {
        part.job.case.on = Subject::Urxe;
        return worker(baseline, part, host);
    }
    let (program, mut command) = (program(part, host)?, Command::new(baseline));
    command.args(["run", "--"]).arg(program.get_program()).args(program.get_args());
    command.envs(program.get_envs().filter_map(|(name, value)| Some((name, value?))));
    Ok(command)
}

fn worker(urxe: &Path, part: Part, host: &Host) -> Result<Command> {
    let mut command = Command::new(urxe);
    command.args(["bench", "--netdev", host.netdev(), "--worker", &serde_json::to_string(&part)?]);
    Ok(command)
}

fn perftest(part: Part, traffic: Traffic, host: &Host) -> Result<Command> {
    let Job { case, seconds, iterations, tuning: Tuning { warm_up, ack_timeout, depth } } = part.job;
    let (device, gid) = host.device(case.on)?;
    let (operation, transport) = (traffic.operation.name(), traffic.transport.name().to_uppercase());
    let kind = if case.row.is_latency() { "lat" } else { "bw" };
    let mut line = format!("ib_{operation}_{kind} -F -d {device} -x {gid} -c {transport} -p {}", part.port);
    line += &format!(" -u {ack_timeout}");
    if traffic.operation != Operation::Atomic {
        line += &format!(" -s {}", traffic.size);
    }
    if !case.row.is_latency() {
        line += &format!(" -N -q {} -t {}", traffic.qps, (MAX_IN_FLIGHT / traffic.qps).min(depth));
    }
    line += &match iterations {
        // perftest excludes the `-f` margin at both ends of the run.
        0 => format!(" -D {} -f {warm_up}", seconds + 2 * warm_up),
        _ => format!(" -n {iterations}"),
    };
    if !part.is_server {
        line += &format!(" {}", part.server);
    }
    Ok(from_line(&line))
}

fn iperf(Part { server, port, job, is_server }: Part) -> Command {
    let (seconds, warm_up) = (job.seconds, job.tuning.warm_up);
    from_line(&match is_server {
        true => format!("iperf3 --server --one-off --bind {server} --port {port}"),
        false => format!("iperf3 --client {server} --port {port} --time {seconds} --omit {warm_up} --json"),
    })
}

fn ucx(Part { server, port, job, is_server }: Part, host: &Host) -> Result<Command> {
    let Job { case, iterations, seconds, tuning } = job;
    let test = match case.on {
        _ if case.row.is_latency() => "tag_lat",
        Subject::Ucx => "ucp_put_bw",
        _ => "tag_bw",
    };
    let for_link = u64::from(iterations) * u64::from(tuning.warm_up) / u64::from(seconds);
    let (size, warm_up) = (case.row.size(), for_link.max(iterations.div_ceil(20).into()));
    let mut command = from_line(&match is_server {
        true => format!("ucx_perftest -p {port}"),
        false => {
            format!("ucx_perftest {server} -p {port} -t {test} -s {size} -n {iterations} -w {warm_up} -f -v")
        }
    });
    if case.on.is_rdma() {
        let (device, gid) = host.device(case.on)?;
        // `rc_v` is `rc_verbs` with the UD transport over which it connects.
        command.env("UCX_TLS", "rc_v").env("UCX_NET_DEVICES", format!("{device}:1"));
        command.env("UCX_IB_GID_INDEX", gid.to_string());
    } else {
        command.env("UCX_TLS", "tcp").env("UCX_NET_DEVICES", host.netdev());
    }
    Ok(command)
}

fn fabric(Part { server, port, job, is_server }: Part, host: &Host) -> Command {
    let provider = if job.case.on.is_rdma() { "verbs" } else { "tcp" };
    let end = if is_server { format!("-B {port}") } else { format!("-P {port} {server}") };
    let (size, iterations) = (job.case.row.size(), job.iterations);
    let mut command = from_line(&format!("fi_pingpong -p {provider} -e msg -S {size} -I {iterations} {end}"));
    command.env("FI_PROVIDER", provider).env("FI_TCP_IFACE", host.netdev());
    // The verbs provider ignores loopback, and takes another interface's address instead.
    if !host.address.is_loopback() {
        command.env("FI_VERBS_IFACE", host.netdev());
    }
    command
}

fn qperf(Part { server, port, job, is_server }: Part) -> Command {
    // Without the connection manager qperf addresses peers by LID, which RoCE lacks.
    let test = if job.case.on.is_rdma() { "-cm1 rc_lat" } else { "tcp_lat" };
    let (seconds, size) = (job.seconds, job.case.row.size());
    from_line(&match is_server {
        true => format!("qperf -lp {port}"),
        false => format!("qperf {server} -lp {port} -t {seconds} -m {size} -uu -e 6 {test} quit"),
    })
}

fn mooncake(
    Part { server, port, job, is_server }: Part,
    operation: Operation,
    host: &Host,
) -> Result<Command> {
    let role = if is_server { "target" } else { "initiator" };
    let (protocol, device) =
        if job.case.on.is_rdma() { ("rdma", host.device(job.case.on)?.0) } else { ("tcp", "") };
    let (own, operation, size) = (host.address, operation.name(), job.case.row.size());
    let mut command = Command::new("python3");
    command.args(["-c", include_str!("mooncake.py"), role, protocol, device]);
    command.args(format!("{own} {server} {port} {operation} {size} {}", job.seconds).split(' '));
    Ok(command)
}

fn from_line(line: &str) -> Command {
    let mut words = line.split(' ');
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words);
    command
}
