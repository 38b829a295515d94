//! Starts the processes of a job on this host, and reads their result.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};

use super::host::Host;
use super::job::{Job, Part};
use super::process::Group;
use super::sample::Sample;
use super::{command, output};

/// Starts the job's servers, and waits until they listen.
pub fn servers(host: &Host, job: Job) -> Result<Group> {
    let mut group = Group::new(job);
    for index in 0..job.case.servers() {
        let part = Part { job, is_server: true, server: host.address, port: port_of(host, index) };
        group.start_listener(command::of(part, host)?, part.port)?;
    }
    if job.case.row.has_rival() {
        let part = Part { job, is_server: true, server: host.address, port: rival_port(host) };
        group.start_listener(command::rival(part), part.port)?;
    }
    Ok(group)
}

pub fn clients(host: &Host, job: Job, server: Ipv4Addr) -> Result<Group> {
    let mut group = Group::new(job);
    for index in 0..job.case.clients() {
        let port = port_of(host, index % job.case.servers().max(1));
        group.start(command::of(Part { job, is_server: false, server, port }, host)?)?;
    }
    if job.case.row.has_rival() {
        group.start(command::rival(Part { job, is_server: false, server, port: rival_port(host) }))?;
    }
    Ok(group)
}

/// Combines the results of a group's processes, which must have ended.
pub fn sample(job: Job, group: &mut Group) -> Result<Sample> {
    let mut outputs = Vec::from_iter(group.outputs());
    let rival = outputs.pop_if(|_| job.case.row.has_rival());
    let samples: Vec<_> = outputs.iter().map(|text| output::parse(job.case, text)).collect::<Result<_>>()?;
    let mut sample = samples.into_iter().reduce(Sample::beside).context("no process ran")?;
    if let Some(text) = rival {
        sample.rival_gb_per_s = Some(output::parse_rival(&text)?);
    }
    Ok(sample)
}

/// The port of the rival TCP flow. Its row has only one server, so the second server's port is free.
fn rival_port(host: &Host) -> u16 {
    port_of(host, 1)
}

fn port_of(host: &Host, server: u32) -> u16 {
    host.port + 1 + server as u16
}
