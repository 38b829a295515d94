//! `sendmmsg` and `recvmmsg`, with their addresses and control messages.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::os::fd::RawFd;
use std::ptr;
use std::time::Duration;

use libc::c_int;

use super::{check, ring};
use crate::datagram::Received;
use crate::{Datagrams, Route};

/// A `sockaddr_in6`, rounded up so that what follows it is aligned.
pub(super) const NAME: usize = 32;
const WORD: usize = size_of::<usize>();
const CONTROL_HEADER: usize = size_of::<libc::cmsghdr>();
const CONTROL_SPACE: usize = (CONTROL_HEADER + size_of::<c_int>()).next_multiple_of(WORD);
/// Room for all control messages: traffic class, hop limit, segment size, count of drops and time of arrival.
pub(super) const CONTROL: usize = 4 * CONTROL_SPACE + CONTROL_HEADER + 2 * WORD;
/// Holds any datagram or GRO batch. The odd size keeps slots from sharing cache sets.
pub(super) const SLOT: usize = (64 << 10) + 320;

pub(super) fn empty_header() -> libc::msghdr {
    // SAFETY: a `msghdr` is integers and pointers, for which zero is valid.
    unsafe { std::mem::zeroed() }
}

/// The address and control messages of one message, as the kernel lays them out.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub(crate) struct MessageHeader {
    name: [u8; NAME],
    control: [u8; CONTROL],
    name_len: usize,
    control_len: usize,
}

impl MessageHeader {
    const EMPTY: MessageHeader =
        MessageHeader { name: [0; NAME], control: [0; CONTROL], name_len: 0, control_len: 0 };

    /// A link-local destination takes its scope from `ifindex`; the kernel ignores it for others.
    /// `own_hop_limit` is the one that the socket uses by itself.
    #[inline]
    pub fn new(
        route: &Route,
        port: u16,
        ifindex: u32,
        own_hop_limit: u8,
        segment_size: Option<u16>,
    ) -> MessageHeader {
        let mut parts = MessageHeader::EMPTY;
        let name = &mut parts.name;
        name[2..4].copy_from_slice(&port.to_be_bytes());
        let (family, level, class, hops) = match route.destination {
            IpAddr::V4(ip) => {
                name[4..8].copy_from_slice(&ip.octets());
                parts.name_len = size_of::<libc::sockaddr_in>();
                (libc::AF_INET, libc::SOL_IP, libc::IP_TOS, libc::IP_TTL)
            }
            IpAddr::V6(ip) => {
                name[8..24].copy_from_slice(&ip.octets());
                name[24..28].copy_from_slice(&ifindex.to_ne_bytes());
                parts.name_len = size_of::<libc::sockaddr_in6>();
                (libc::AF_INET6, libc::SOL_IPV6, libc::IPV6_TCLASS, libc::IPV6_HOPLIMIT)
            }
        };
        name[..2].copy_from_slice(&(family as u16).to_ne_bytes());
        if route.traffic_class != Route::DEFAULT_TRAFFIC_CLASS {
            parts.add(level, class, &c_int::from(route.traffic_class).to_ne_bytes());
        }
        if route.hop_limit != own_hop_limit {
            // IPv4 refuses zero, which programs pass for a peer on the same link.
            parts.add(level, hops, &c_int::from(route.hop_limit.max(1)).to_ne_bytes());
        }
        if let Some(size) = segment_size {
            parts.add(libc::SOL_UDP, libc::UDP_SEGMENT, &size.to_ne_bytes());
        }
        parts
    }

    #[inline]
    fn add(&mut self, level: c_int, kind: c_int, value: &[u8]) {
        let room = &mut self.control[self.control_len..][..CONTROL_SPACE];
        room[..WORD].copy_from_slice(&(CONTROL_HEADER + value.len()).to_ne_bytes());
        room[WORD..][..4].copy_from_slice(&level.to_ne_bytes());
        room[WORD + 4..][..4].copy_from_slice(&kind.to_ne_bytes());
        room[CONTROL_HEADER..][..value.len()].copy_from_slice(value);
        self.control_len += CONTROL_SPACE;
    }

    /// Sends one message without blocking.
    #[inline]
    pub fn send(&self, fd: RawFd, bytes: &[u8]) -> io::Result<()> {
        let flags = libc::MSG_DONTWAIT;
        let result = if self.control_len == 0 {
            let (name, name_len) = (self.name.as_ptr(), self.name_len);
            // SAFETY: the kernel reads `bytes` and the name, within their lengths.
            unsafe { libc::syscall(libc::SYS_sendto, fd, bytes.as_ptr(), bytes.len(), flags, name, name_len) }
        } else {
            let mut vector = vector(bytes);
            let header = self.header(&mut vector);
            // SAFETY: the header points into `self`, `vector` and `bytes`, which the kernel only reads.
            unsafe { libc::syscall(libc::SYS_sendmsg, fd, &raw const header, flags) }
        };
        check(result).map(drop)
    }

    fn header(&self, vector: *mut libc::iovec) -> libc::msghdr {
        let mut header = empty_header();
        header.msg_name = self.name.as_ptr().cast_mut().cast();
        header.msg_namelen = self.name_len as _;
        header.msg_control = self.control.as_ptr().cast_mut().cast();
        header.msg_controllen = self.control_len as _;
        header.msg_iov = vector;
        header.msg_iovlen = 1;
        header
    }
}

fn vector(bytes: &[u8]) -> libc::iovec {
    libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() }
}

/// A message to send: its header, and where its bytes are in a buffer.
type Message = (MessageHeader, Range<usize>);

/// Room for the arguments of `sendmmsg`.
#[derive(Default)]
pub(crate) struct Outgoing {
    messages: Vec<Message>,
    vectors: Vec<libc::iovec>,
    headers: Vec<libc::mmsghdr>,
}

// SAFETY: the pointers are written afresh before each use, and mean nothing between calls.
unsafe impl Send for Outgoing {}

impl Outgoing {
    /// Sends a first part of `messages`, at least one, and returns how many it has tried. Those that the kernel refuses
    /// are added to `failures`. An `Err` stands for a refusal of the first message alone.
    #[inline(never)]
    pub fn send(
        &mut self,
        fd: RawFd,
        buffer: &[u8],
        messages: impl Iterator<Item = Message>,
        failures: &mut Vec<(usize, io::Error)>,
    ) -> io::Result<usize> {
        self.messages.clear();
        self.messages.extend(messages);
        let headers = self.headers(buffer);
        if let Some(ring) = ring::of_this_thread() {
            let fail = |place, errno| failures.push((place, io::Error::from_raw_os_error(errno)));
            // SAFETY: the headers point into `self` and `buffer`.
            return unsafe { ring.send(fd, headers, fail) }.map(|()| headers.len());
        }
        let (headers, count) = (headers.as_mut_ptr(), headers.len());
        // SAFETY: as above, and the kernel writes only `msg_len`.
        check(unsafe { libc::syscall(libc::SYS_sendmmsg, fd, headers, count, libc::MSG_DONTWAIT) })
    }

    fn headers(&mut self, buffer: &[u8]) -> &mut [libc::mmsghdr] {
        self.vectors.clear();
        self.vectors.extend(self.messages.iter().map(|(_, bytes)| vector(&buffer[bytes.clone()])));
        self.headers.clear();
        self.headers.extend(
            (self.messages.iter().zip(&mut self.vectors))
                .map(|((parts, _), vector)| libc::mmsghdr { msg_hdr: parts.header(vector), msg_len: 0 }),
        );
        &mut self.headers
    }
}

/// Buffers for `recvmmsg`. Their pages become resident only as they are used.
pub(crate) struct Incoming {
    slots: Vec<u8>,
    addressing: Vec<MessageHeader>,
    /// Only the kernel reads these, through `headers`.
    _vectors: Vec<libc::iovec>,
    headers: Vec<libc::mmsghdr>,
    filled: usize,
}

// SAFETY: the pointers lead only into allocations that the value owns.
unsafe impl Send for Incoming {}

impl Incoming {
    pub const CAPACITY: usize = 16;

    pub fn new() -> Incoming {
        let mut slots = vec![0u8; Self::CAPACITY * SLOT];
        let mut addressing = vec![MessageHeader::EMPTY; Self::CAPACITY];
        let slot =
            |i| libc::iovec { iov_base: slots.as_mut_ptr().wrapping_add(i * SLOT).cast(), iov_len: SLOT };
        let mut vectors: Vec<_> = (0..Self::CAPACITY).map(slot).collect();
        let header = |i| {
            let parts = addressing.as_mut_ptr().wrapping_add(i).cast::<u8>();
            let mut header = empty_header();
            header.msg_name = parts.cast();
            header.msg_control = parts.wrapping_add(std::mem::offset_of!(MessageHeader, control)).cast();
            header.msg_iov = vectors.as_mut_ptr().wrapping_add(i);
            header.msg_iovlen = 1;
            libc::mmsghdr { msg_hdr: header, msg_len: 0 }
        };
        let headers = (0..Self::CAPACITY).map(header).collect();
        Incoming { slots, addressing, _vectors: vectors, headers, filled: Self::CAPACITY }
    }

    /// Takes up to `limit` messages without blocking, and returns how many.
    #[inline]
    pub fn receive(&mut self, fd: RawFd, limit: usize) -> usize {
        for header in &mut self.headers[..self.filled] {
            header.msg_hdr.msg_namelen = NAME as _;
            header.msg_hdr.msg_controllen = CONTROL as _;
        }
        let (headers, limit) = (self.headers.as_mut_ptr(), limit.min(Self::CAPACITY));
        let (flags, timeout) = (libc::MSG_DONTWAIT, ptr::null::<libc::timespec>());
        self.filled = if limit == 1 {
            let first = &mut self.headers[0];
            // SAFETY: the header points at buffers of `self`, with their true lengths.
            let len = unsafe { libc::syscall(libc::SYS_recvmsg, fd, &raw mut first.msg_hdr, flags) };
            first.msg_len = len as _;
            usize::from(len >= 0)
        } else {
            // SAFETY: as above, for each header.
            unsafe { libc::syscall(libc::SYS_recvmmsg, fd, headers, limit, flags, timeout) }.max(0) as usize
        };
        self.filled
    }

    /// The length of each message that the last `receive` took.
    pub fn sizes(&self) -> impl Iterator<Item = usize> {
        self.headers[..self.filled].iter().map(|header| header.msg_len as usize)
    }

    /// One of the messages that the last `receive` took from a socket bound to `destination`.
    #[inline(always)]
    pub fn message(&self, index: usize, destination: &SocketAddr) -> Option<Received<'_>> {
        let (header, parts) = (&self.headers[index], &self.addressing[index]);
        let control = parts.control.get(..header.msg_hdr.msg_controllen as _)?;
        parse(&parts.name, control, &self.slots[index * SLOT..][..header.msg_len as usize], destination)
    }
}

/// Reads a received message's source and control messages. Returns `None` for an empty datagram.
#[inline(always)]
pub(super) fn parse<'a>(
    name: &[u8],
    mut control: &[u8],
    bytes: &'a [u8],
    destination: &SocketAddr,
) -> Option<Received<'a>> {
    let (destination, destination_port) = (destination.ip(), destination.port());
    let ip = match destination {
        IpAddr::V4(_) => IpAddr::from(field::<4>(name, 4)?),
        IpAddr::V6(_) => IpAddr::from(field::<16>(name, 8)?),
    };
    let source = SocketAddr::new(ip, u16::from_be_bytes(field(name, 2)?));
    let (traffic_class, hop_limit) = (0, Route::DEFAULT_HOP_LIMIT);
    let mut datagrams = Datagrams {
        source,
        destination,
        destination_port,
        traffic_class,
        hop_limit,
        segment_size: bytes.len(),
        bytes,
        waited: Duration::ZERO,
        follows_overflow: false,
    };
    let (mut stamp, mut drops) = (None, 0);
    while let Some(message) = control.first_chunk::<CONTROL_SPACE>() {
        let int = |at| field(message, at).map(c_int::from_ne_bytes);
        let word = |at| field(control, at).map(usize::from_ne_bytes);
        let value = int(CONTROL_HEADER)?;
        match (int(WORD)?, int(WORD + 4)?) {
            (libc::SOL_IP, libc::IP_TOS) => datagrams.traffic_class = message[CONTROL_HEADER],
            (libc::SOL_IPV6, libc::IPV6_TCLASS) => datagrams.traffic_class = value as u8,
            (libc::SOL_IP, libc::IP_TTL) | (libc::SOL_IPV6, libc::IPV6_HOPLIMIT) => {
                datagrams.hop_limit = value as u8
            }
            (libc::SOL_UDP, libc::UDP_GRO) => datagrams.segment_size = value as usize,
            (libc::SOL_SOCKET, libc::SO_RXQ_OVFL) => drops = value as u32,
            (libc::SOL_SOCKET, libc::SCM_TIMESTAMPNS) => {
                stamp =
                    Some(word(CONTROL_HEADER)? as u64 * 1_000_000_000 + word(CONTROL_HEADER + WORD)? as u64)
            }
            _ => {}
        }
        control = control.get(word(0)?.max(CONTROL_HEADER).next_multiple_of(WORD)..).unwrap_or_default();
    }
    (datagrams.segment_size > 0).then_some(Received { datagrams, stamp, drops })
}

#[inline]
fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}
