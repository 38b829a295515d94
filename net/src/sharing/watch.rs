//! Learning at once that a device on this host has gone.
//!
//! The watcher connects to the name of the other device's first range. That device answers with the reading end of a
//! pipe that it never writes to, which hangs up when it dies. So it needs no descriptor for each watcher. Until the
//! answer has come, the connection itself hangs up if the device dies.

use std::collections::HashMap;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use rustix::pipe::{PipeFlags, pipe_with};

use super::events::{ACCEPTS_AT_A_TIME, Event, Events};
use super::names::{self, Names, Socket};
use super::range::name_of;
use crate::fork::descriptor::Private;
use crate::sys;

const ONE_DESCRIPTOR: usize = rustix::cmsg_space!(ScmRights(1));

enum Watch {
    Connection(Socket),
    Pipe(Private<OwnedFd>),
}

pub(super) struct Watches {
    names: Names,
    events: Arc<Events>,
    /// The name of this device's first range, to which watchers connect.
    name: Socket,
    /// The reading and writing ends of the pipe for watchers, made when the first one comes.
    pipe: Option<[Private<OwnedFd>; 2]>,
    watched: HashMap<u16, Watch>,
}

impl Watches {
    pub fn new(names: Names, events: Arc<Events>, name: Socket) -> io::Result<Watches> {
        events.add(&name, Event::Watchers)?;
        Ok(Watches { names, events, name, pipe: None, watched: HashMap::new() })
    }

    /// Starts to watch the owner of `range`, and returns whether there is one.
    pub fn watch(&mut self, range: u16) -> io::Result<bool> {
        if !self.watched.contains_key(&range) {
            let Some(connection) = self.names.connect(&name_of(range))? else { return Ok(false) };
            self.events.add(&connection, Event::Watched(range))?;
            self.watched.insert(range, Watch::Connection(connection));
        }
        Ok(true)
    }

    pub fn answer_watchers(&mut self) -> io::Result<()> {
        let new = || Private::open_pair(|| pipe_with(PipeFlags::CLOEXEC));
        let pipe = self.pipe.take().map_or_else(new, Ok)?;
        let [reading_end, _] = self.pipe.insert(pipe);
        for _ in 0..ACCEPTS_AT_A_TIME {
            // The watcher may have gone.
            let _ = send_descriptor(&names::accept(&self.name)?, reading_end);
        }
        self.events.rearm(&self.name, Event::Watchers);
        Ok(())
    }

    /// Returns whether the owner of a watched range has gone. After that, or an error, it is no longer watched.
    pub fn has_gone(&mut self, range: u16) -> io::Result<bool> {
        let watch = match self.watched.remove(&range) {
            None => return Ok(false),
            Some(Watch::Pipe(pipe)) if has_hung_up(&pipe) => return Ok(true),
            Some(Watch::Connection(connection)) if has_hung_up(&connection) => {
                match Private::open(|| receive_descriptor(&connection)) {
                    Ok(pipe) => {
                        self.events.add(&pipe, Event::Watched(range))?;
                        Watch::Pipe(pipe)
                    }
                    // The owner has died, or could not answer.
                    Err(error) if error.kind() == io::ErrorKind::ConnectionReset => {
                        return self.watch(range).map(|has_owner| !has_owner);
                    }
                    Err(error) => return Err(error),
                }
            }
            Some(watch) => watch,
        };
        self.watched.insert(range, watch);
        Ok(false)
    }
}

pub(super) fn has_hung_up(fd: &Private<OwnedFd>) -> bool {
    sys::poll(&mut [libc::pollfd { fd: fd.raw(), events: 0, revents: 0 }], Some(Duration::ZERO))
}

fn send_descriptor(socket: &Socket, fd: &OwnedFd) -> rustix::io::Result<usize> {
    let (mut space, fds) = ([MaybeUninit::zeroed(); ONE_DESCRIPTOR], [std::os::fd::AsFd::as_fd(fd)]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&fds));
    net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)
}

fn receive_descriptor(socket: &Socket) -> rustix::io::Result<OwnedFd> {
    let mut space = [MaybeUninit::zeroed(); ONE_DESCRIPTOR];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let got = net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(mut fds)) => fds.next().ok_or(Errno::MFILE),
        _ if got.bytes == 0 => Err(Errno::CONNRESET),
        _ => Err(Errno::MFILE),
    }
}
