//! The two ends of a benchmark between hosts. Each request has a TCP connection, which carries lines of JSON.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener, ToSocketAddrs};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::host::Host;
use super::inventory::Inventory;
use super::job::Job;
use super::launch;
use super::line::{ANSWER_TIMEOUT, Line};

#[derive(Serialize, Deserialize)]
enum Request {
    /// Answered with an [`Inventory`].
    Describe,
    /// Starts a job's servers. The first answer comes when they listen. The second comes when they have
    /// ended, and has the number of busy cores. On UC and UD a third has the sample that they measured.
    Serve(Job),
}

/// A host that runs `urxe bench --server`.
pub struct RemoteHost {
    address: SocketAddrV4,
    pub inventory: Inventory,
}

impl RemoteHost {
    pub fn connect(name: &str, port: u16) -> Result<Self> {
        let addresses = (name.trim(), port).to_socket_addrs().into_iter().flatten();
        let mut ipv4 = addresses.filter_map(|address| match address {
            SocketAddr::V4(address) => Some(address),
            SocketAddr::V6(_) => None,
        });
        let address = ipv4.next().with_context(|| format!("the peer {name:?} has no IPv4 address"))?;
        let describe = || {
            let mut line = Line::connect(address, ANSWER_TIMEOUT)?;
            line.send(&Request::Describe)?;
            line.answered()
        };
        let inventory: Inventory = describe()
            .with_context(|| format!("no server at {address} (start `urxe bench --server` there first)"))?;
        let version = &inventory.machine.urxe;
        ensure!(
            version == env!("CARGO_PKG_VERSION"),
            "the peer has urxe {version:?}: use one version on both"
        );
        Ok(Self { address, inventory })
    }

    pub fn ip(&self) -> Ipv4Addr {
        *self.address.ip()
    }

    /// Starts the job's servers, and waits until they listen. Dropping the returned connection ends them.
    pub fn start_servers(&self, job: Job) -> Result<Line> {
        let mut line = Line::connect(self.address, job.time_limit() + ANSWER_TIMEOUT)?;
        line.send(&Request::Serve(job))?;
        line.answered::<()>()?;
        Ok(line)
    }
}

/// Serves one request at a time, for ever.
pub fn serve(host: &Host) -> Result<()> {
    let address = SocketAddrV4::new(host.address, host.port);
    let listener =
        TcpListener::bind(address).with_context(|| format!("cannot listen on {address} (try --port)"))?;
    eprintln!(
        "Listening on {address}. This is unauthenticated: whoever can reach it can run benchmarks here."
    );
    loop {
        let (stream, client) = listener.accept()?;
        let Ok(mut line) = Line::new(stream, ANSWER_TIMEOUT) else { continue };
        if let Err(error) = handle(host, &mut line) {
            let error = format!("{error:#}");
            eprintln!("{}: {}", client.ip(), error.escape_debug());
            let _ = line.send(&Err::<(), _>(error));
        }
    }
}

fn handle(host: &Host, line: &mut Line) -> Result<()> {
    match line.receive().context("not a request")? {
        Request::Describe => line.answer(Inventory::take(host)?),
        Request::Serve(job) => {
            let mut servers = launch::servers(host, job.check()?)?;
            eprintln!("Serving {}", job.case);
            line.answer(())?;
            let cores = servers.watch(|| line.check_quiet())?;
            line.answer(cores)?;
            if job.case.is_counted_by_server() {
                line.answer(launch::sample(job, &mut servers)?)?;
            }
            Ok(())
        }
    }
}
