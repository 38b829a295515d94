//! Starts the processes of a job on this host, and reads their result.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};

use super::host::Host;
use super::job::{Job, Part};
use super::process::Group;
use super::sample::Sample;
use super::{command, output};

/// Returns once they listen.
pub fn servers(host: &Host, job: Job) -> Result<Group> {
    let mut group = Group::new(job);
    for index in 0..job.case.servers() {
        let part = Part { job, is_server: true, server: host.address, port: port_of(host, index) };
        group.start_listener(command::of(part, host)?, part.port)?;
    }
    Ok(group)
}

pub fn clients(host: &Host, job: Job, server: Ipv4Addr) -> Result<Group> {
    let mut group = Group::new(job);
    for index in 0..job.case.clients() {
        let port = port_of(host, index % job.case.servers().max(1));
        group.start(command::of(Part { job, is_server: false, server, port }, host)?)?;
    }
    Ok(group)
}

/// What the processes of a group, which have ended, measured together.
pub fn sample(job: Job, group: &mut Group) -> Result<Sample> {
    let samples: Vec<_> =
        group.outputs().map(|text| output::parse(job.case, &text)).collect::<Result<_>>()?;
    samples.into_iter().reduce(Sample::beside).context("no process ran")
}

fn port_of(host: &Host, server: u32) -> u16 {
    host.port + 1 + server as u16
}
