//! A workload shaped like a key-value store: one thread at each end sleeps in `epoll`, and each connection
//! has one small request in flight. The same loops run on TCP and on verbs.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::ibverbs::{Device, MESSAGE_BYTES, Message, QpConnection};
use crate::host::Host;
use crate::job::Part;
use crate::line::Line;
use crate::os::epoll_wait;
use crate::row::Operation;
use crate::sample::Sample;

trait Connection: AsFd {
    fn send(&mut self, message: &Message) -> Result<()>;
    /// Called when the descriptor is readable. Returns the message once all of it has arrived.
    fn receive(&mut self) -> Result<Option<Message>>;
}

impl Connection for QpConnection<'_> {
    fn send(&mut self, message: &Message) -> Result<()> {
        self.post(message)
    }

    fn receive(&mut self) -> Result<Option<Message>> {
        self.handle_event()
    }
}

struct TcpConnection {
    stream: TcpStream,
    incoming: Message,
    filled: usize,
}

impl TcpConnection {
    fn new(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        Ok(Self { stream, incoming: [0; MESSAGE_BYTES], filled: 0 })
    }
}

impl AsFd for TcpConnection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

impl Connection for TcpConnection {
    fn send(&mut self, message: &Message) -> Result<()> {
        Ok(self.stream.write_all(message)?)
    }

    fn receive(&mut self) -> Result<Option<Message>> {
        match self.stream.read(&mut self.incoming[self.filled..]) {
            Ok(0) => bail!("the other side hung up"),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
            count => self.filled = (self.filled + count?) % MESSAGE_BYTES,
        }
        Ok((self.filled == 0).then_some(self.incoming))
    }
}

struct Poller {
    epoll: OwnedFd,
    events: Vec<libc::epoll_event>,
}

impl Poller {
    fn new<'a>(descriptors: impl Iterator<Item = BorrowedFd<'a>>) -> Result<Self> {
        let (epoll, mut count) = (epoll::create(CreateFlags::CLOEXEC)?, 0);
        for descriptor in descriptors {
            epoll::add(&epoll, descriptor, EventData::new_u64(count as u64), EventFlags::IN)?;
            count += 1;
        }
        Ok(Self { epoll, events: vec![libc::epoll_event { events: 0, u64: 0 }; count] })
    }

    /// Waits, and returns the indices of the readable descriptors.
    fn wait(&mut self) -> Result<impl Iterator<Item = usize>> {
        let count = epoll_wait(self.epoll.as_fd(), &mut self.events)?;
        Ok(self.events[..count].iter().map(|event| event.u64 as usize))
    }
}

/// Runs either end. Only the client returns a sample.
pub fn run(part: Part, host: &Host, operation: Operation, count: u32) -> Result<Option<Sample>> {
    let listener = part.is_server.then(|| TcpListener::bind(part.server_address())).transpose()?;
    let next_stream = || match &listener {
        Some(listener) => listener.accept().map(|(stream, _)| stream),
        None => TcpStream::connect(part.server_address()),
    };
    let mut line = Line::new(next_stream()?, part.job.time_limit())?;
    if part.job.case.on.is_rdma() {
        let (name, gid_index) = host.device(part.job.case.on)?;
        let device = Device::open(name, gid_index)?;
        let connect = |_| QpConnection::new(&device, operation, |own| exchange(&mut line, own));
        let connections = (0..count).map(connect).collect::<Result<Vec<_>>>()?;
        converse(part, connections, line)
    } else {
        let connections =
            (0..count).map(|_| TcpConnection::new(next_stream()?)).collect::<Result<Vec<_>>>()?;
        converse(part, connections, line)
    }
}

/// Swaps a value with the other end, which also serves as a barrier.
fn exchange<T: serde::Serialize + serde::de::DeserializeOwned>(line: &mut Line, own: T) -> Result<T> {
    line.send(&own)?;
    line.receive()
}

fn converse(part: Part, mut connections: Vec<impl Connection>, mut line: Line) -> Result<Option<Sample>> {
    exchange(&mut line, ())?;
    let sample = match part.is_server {
        true => serve(&mut connections, &line).map(|()| None)?,
        false => Some(Sample::of_rate(request(&mut connections, part.job.duration())?)),
    };
    exchange(&mut line, ()).map(|()| sample)
}

/// Echoes each request, until the client sends on the control connection.
fn serve(connections: &mut [impl Connection], line: &Line) -> Result<()> {
    let mut poller = Poller::new(connections.iter().map(AsFd::as_fd).chain([line.as_fd()]))?;
    loop {
        for index in poller.wait()? {
            let Some(connection) = connections.get_mut(index) else { return Ok(()) };
            if let Some(request) = connection.receive()? {
                connection.send(&request)?;
            }
        }
    }
}

/// Sends requests for `duration` and checks each reply. Returns the replies per second.
fn request(connections: &mut [impl Connection], duration: Duration) -> Result<f64> {
    let mut poller = Poller::new(connections.iter().map(AsFd::as_fd))?;
    let mut requests = vec![[0; MESSAGE_BYTES]; connections.len()];
    let (start, mut replies, mut open) = (Instant::now(), 0_u64, connections.len());
    connections.iter_mut().zip(&requests).try_for_each(|(connection, request)| connection.send(request))?;
    while open > 0 {
        let is_over = start.elapsed() >= duration;
        for index in poller.wait()? {
            let Some(reply) = connections[index].receive()? else { continue };
            ensure!(reply == requests[index], "a reply is not that of its request");
            replies += 1;
            if is_over {
                open -= 1;
            } else {
                requests[index].as_chunks_mut().0.fill(replies.to_le_bytes());
                connections[index].send(&requests[index])?;
            }
        }
    }
    Ok(replies as f64 / start.elapsed().as_secs_f64())
}
