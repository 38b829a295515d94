//! Built-in benchmark processes, for rows that have no outside program or whose program needs a wrapper.

mod bare;
mod bare_ping;
mod contention;
mod epoll;
mod ibverbs;
mod iscsi;
mod valkey;
mod verbs;

use anyhow::Result;

use super::case::{Program, Subject};
use super::host::Host;
use super::job::Part;
use super::row::Row;

/// Runs one process of a job. A client prints its sample.
pub fn run(part: Part, host: &Host) -> Result<()> {
    let case = part.job.case;
    let sample = match (case.on, case.row, part.is_server) {
        (.., true) if case.program() == Program::Iscsi => return iscsi::target(part),
        (.., false) if case.program() == Program::Iscsi => return iscsi::initiator(part),
        (_, Row::Valkey(_), true) => return valkey::server(part),
        (_, Row::Valkey(clients), false) => return valkey::clients(part, clients),
        (Subject::Bare, Row::Stream, true) => return bare::receive(part),
        (Subject::Bare, Row::Stream, false) => bare::send(part, host.netdev())?,
        (Subject::Bare, _, true) => return bare_ping::server(part),
        (Subject::Bare, _, false) => bare_ping::client(part)?,
        (_, Row::Epoll(operation, connections), _) => match epoll::run(part, host, operation, connections)? {
            Some(sample) => sample,
            None => return Ok(()),
        },
        (_, Row::Incast(_) | Row::Loaded(_), true) => return contention::server(part),
        (_, Row::Incast(_) | Row::Loaded(_), false) => contention::client(part)?,
        (.., true) => return verbs::server(part),
        (.., false) => verbs::client(part)?,
    };
    println!("{}", serde_json::to_string(&sample)?);
    Ok(())
}
