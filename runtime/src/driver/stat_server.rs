//! The device's side of `urxe stat`. It has its own thread, so that it answers even if the others are stuck.

use std::io::{self, BufWriter, Write};
use std::iter;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use urxe_net::{Private, peer_credentials};

use crate::Io;
use crate::driver::Engine;
use crate::observe::recorder::{Blocked, Recording};
use crate::observe::stat::{
    Details, FaultReport, NAME_PREFIX, ROOT, Report, Request, Resources, Status, own_uid, program,
};
use crate::os::spawn;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// Large enough for the longest fault spec.
const LONGEST_REQUEST: usize = 64 << 10;
const BACKLOG: i32 = 32;
/// How long to wait for a slow client, and before retrying an `accept` that failed for lack of descriptors.
const READER_WAIT: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
/// How long to try for locks that the program holds.
const LOCK_WAIT: Duration = Duration::from_millis(500);
const LOCK_INTERVAL: Duration = Duration::from_micros(20);

/// Answers requests until it is dropped.
pub struct Server {
    stop: Arc<Private<OwnedFd>>,
    thread: Option<JoinHandle<()>>,
}

struct Service {
    engine: Arc<Engine>,
    /// The user that opened the device. The process may have changed its user id since.
    user: u32,
    io: Io,
    listener: Private<OwnedFd>,
    stop: Arc<Private<OwnedFd>>,
}

impl Server {
    pub fn start(engine: &Arc<Engine>, io: Io) -> io::Result<Self> {
        let (user, pid) = (own_uid(), std::process::id());
        // This fits: a socket address has 107 bytes, and a device's name at most 63.
        let address = format!("{NAME_PREFIX}{user}/{pid}/{}/{:x}", engine.identity.name, fastrand::u32(..));
        let listener =
            Private::open(|| net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None))?;
        net::bind(&listener, &SocketAddrUnix::new_abstract_name(address.as_bytes())?)?;
        net::listen(&listener, BACKLOG)?;
        let stop = Arc::new(Private::open(|| eventfd(0, EventfdFlags::CLOEXEC))?);
        let service = Service { engine: engine.clone(), user, io, listener, stop: stop.clone() };
        let thread = spawn("urxe-stat", move || {
            service.run().unwrap_or_else(|error| tracing::debug!("urxe stat is no longer answered: {error}"));
        })?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if rustix::io::write(&*self.stop, &1u64.to_ne_bytes()).is_ok() {
            drop(thread.join());
        }
    }
}

impl Service {
    fn run(&self) -> io::Result<()> {
        let listener = &self.listener;
        loop {
            self.wait(listener, PollFlags::IN, None)?;
            match Private::open(|| net::accept_with(listener, FLAGS)) {
                Ok(reader) => {
                    self.answer(&reader).unwrap_or_else(|error| tracing::debug!("no report: {error}"));
                }
                Err(_) => drop(self.wait(listener, PollFlags::empty(), Some(&READER_WAIT))?),
            }
        }
    }

    /// Returns true if `socket` became ready in time. Fails once the device is closed.
    fn wait(&self, socket: &OwnedFd, event: PollFlags, timeout: Option<&Timespec>) -> io::Result<bool> {
        let mut fds = [PollFd::new(socket, event), PollFd::new(&*self.stop, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut fds, timeout))?;
        if !fds[1].revents().is_empty() || fds[0].revents().contains(PollFlags::NVAL) {
            return Err(io::Error::other("the device is closed"));
        }
        Ok(!fds[0].revents().is_empty())
    }

    fn answer(&self, socket: &OwnedFd) -> io::Result<()> {
        if ![self.user, own_uid(), ROOT].contains(&peer_credentials(socket)?.uid) {
            return Err(io::Error::other("another user asked"));
        }
        let request = self.read_request(socket)?;
        // Skip a client that has hung up, as those do that gave up while this process was stopped.
        if self.wait(socket, PollFlags::empty(), Some(&Timespec::default()))? {
            return Ok(());
        }
        if let Some(Request::Faults(spec)) = &request {
            self.engine.set_faults(&spec.parse()?);
        }
        let report = self.report(request.as_ref());
        let mut reader = BufWriter::with_capacity(64 << 10, Reader { service: self, socket });
        serde_json::to_writer(&mut reader, &report)?;
        reader.flush()
    }

    fn read_request(&self, socket: &OwnedFd) -> io::Result<Option<Request>> {
        let (mut request, mut chunk) = (Vec::new(), [0; 4096]);
        while request.len() < LONGEST_REQUEST && self.wait(socket, PollFlags::IN, Some(&READER_WAIT))? {
            match net::recv(socket, &mut chunk[..], RecvFlags::empty())? {
                (0, _) => break,
                (len, _) => request.extend(&chunk[..len]),
            }
        }
        Ok((!request.is_empty()).then(|| serde_json::from_slice(&request)).transpose()?)
    }

    fn resources(&self, mut wait: impl FnMut() -> bool) -> Resources {
        let Engine { adapter, census, gsi, .. } = &*self.engine;
        let mut tries = iter::once(true).chain(iter::repeat_with(&mut wait)).take_while(|&again| again);
        Resources {
            contexts: self.engine.contexts(),
            pds: census.pds.living().iter().map(|(_, id)| id.0).collect(),
            regions: adapter.keys().regions().into_iter().map(|(pd, len)| (pd.0, len)).collect(),
            ids: tries.find_map(|_| gsi.inspect()).unwrap_or_default(),
        }
    }

    fn report(&self, request: Option<&Request>) -> Report {
        let Engine { identity, adapter, census, port, config, tap, .. } = &*self.engine;
        let start = Instant::now();
        let wait = || {
            std::thread::sleep(LOCK_INTERVAL);
            start.elapsed() < LOCK_WAIT
        };
        let snapshot = adapter.inspect(census, self.engine.now(), wait);
        let resources = matches!(request, Some(Request::Resources)).then(|| self.resources(wait));
        let recording = matches!(request, Some(Request::History)).then(Recording::take).flatten();
        let blocked = Blocked::all();
        let (link, injector) = (port.link(), &tap.lock().injector);
        let faults = (!injector.faults().is_empty()).then(|| FaultReport {
            spec: injector.faults().to_string(),
            seed: tap.seed,
            injected: injector.injected(),
        });
        let details = Details {
            netdev: link.name.clone(),
            udp_port: config.udp_port,
            gids: link.addresses.clone(),
            link_up: link.up && !tap.link_is_cut(),
            io: self.io.to_string(),
            strict: config.strict,
            faults,
            removed: identity.is_removed(),
            resources,
            blocked,
            recording,
            snapshot,
        };
        let (pid, name) = (std::process::id(), identity.name.clone());
        Report { pid, program: program("self"), name, status: Status::Running, details: Some(details) }
    }
}

struct Reader<'a> {
    service: &'a Service,
    socket: &'a OwnedFd,
}

impl Write for Reader<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match net::send(self.socket, bytes, SendFlags::NOSIGNAL) {
                Err(Errno::AGAIN)
                    if self.service.wait(self.socket, PollFlags::OUT, Some(&READER_WAIT))? => {}
                sent => return Ok(sent?),
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
