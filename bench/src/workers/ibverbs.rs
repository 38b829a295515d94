//! A connection on libibverbs' C ABI, built as an event-driven C program builds it: an RC QP with its own CQ
//! and non-blocking channel. The library is loaded at run time, so `urxe` neither links with it nor needs its
//! headers.
//!
//! No object is ever destroyed, so every pointer to one stays valid. The process ends with its run.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::mem::transmute;
use std::os::fd::{AsFd, BorrowedFd};
use std::{io, ptr, slice};

use anyhow::{Context, Result, ensure};
use libloading::Library;
use serde::{Deserialize, Serialize};
use urxe::verbs::{Access, CompletionKind, Lkey, Mtu, QpState, QpType, SendFlags, Sge, Status};

use crate::row::Operation;
use crate::sys::*;

pub const MESSAGE_BYTES: usize = 64;
pub type Message = [u8; MESSAGE_BYTES];

/// One send in this many is signaled. A program must signal some sends to free its send queue's slots.
const SIGNAL_INTERVAL: u32 = 128;
const RECEIVES: u32 = 16;
const POLL_BATCH: usize = 16;
const ACCESS: u32 = Access::LOCAL_WRITE.union(Access::REMOTE_WRITE).bits();

type PostSend = unsafe extern "C" fn(*mut ibv_qp, *const ibv_send_wr, *mut *const ibv_send_wr) -> c_int;
type PostRecv = unsafe extern "C" fn(*mut ibv_qp, *const ibv_recv_wr, *mut *const ibv_recv_wr) -> c_int;
type PollCq = unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int;
type ReqNotifyCq = unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int;

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        struct Functions { $($name: unsafe extern "C" fn($($argument),*) $(-> $result)?),* }

        impl Functions {
            fn load() -> Result<Self> {
                // SAFETY: the library is never unloaded, and the types are those of its header.
                unsafe {
                    let library = Library::new("libibverbs.so.1").context("apt install libibverbs1")?;
                    let library = Box::leak(Box::new(library));
                    Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?),* })
                }
            }
        }
    };
}

functions! {
    fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    fn ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
    fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    fn ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, u32) -> *mut ibv_mr;
    fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    fn ibv_create_cq(*mut ibv_context, u32, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    fn ibv_modify_qp(*mut ibv_qp, *const ibv_qp_attr, u32) -> c_int;
    fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    fn ibv_ack_cq_events(*mut ibv_cq, c_uint);
}

pub struct Device {
    functions: Functions,
    context: *mut ibv_context,
    pd: *mut ibv_pd,
    gid: ibv_gid,
    gid_index: u8,
    post_send: PostSend,
    post_recv: PostRecv,
    poll_cq: PollCq,
    req_notify_cq: ReqNotifyCq,
}

/// The connection details that the two ends exchange.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Address {
    gid: [u8; 16],
    qpn: u32,
    incoming: u64,
    rkey: u32,
}

/// Only one message is under way in each direction, so one buffer for each is enough.
#[repr(C)]
struct Buffers {
    incoming: Message,
    outgoing: Message,
}

pub struct QpConnection<'a> {
    device: &'a Device,
    channel: *mut ibv_comp_channel,
    cq: *mut ibv_cq,
    qp: *mut ibv_qp,
    buffers: *mut Buffers,
    lkey: u32,
    opcode: u32,
    peer: Address,
    posted: u32,
}

impl Device {
    pub fn open(name: &str, gid_index: u8) -> Result<Self> {
        let (functions, mut count, mut gid) = (Functions::load()?, 0, ibv_gid::default());
        // SAFETY: each pointer is the library's and checked. The list has `count` devices with terminated names,
        // and the table of operations has the functions that the header's inline verbs call.
        unsafe {
            let list = created("ibv_get_device_list", (functions.ibv_get_device_list)(&mut count))?;
            let is_named =
                |device: &*mut ibv_device| CStr::from_ptr((**device).name.as_ptr()).to_str() == Ok(name);
            let device = slice::from_raw_parts(list, count as usize).iter().copied().find(is_named);
            let device = device.with_context(|| format!("there is no device {name}"))?;
            let context = created("ibv_open_device", (functions.ibv_open_device)(device))?;
            check("ibv_query_gid", (functions.ibv_query_gid)(context, 1, gid_index.into(), &mut gid))?;
            let ops = (*context).ops;
            Ok(Self {
                pd: created("ibv_alloc_pd", (functions.ibv_alloc_pd)(context))?,
                post_send: transmute::<Op, PostSend>(ops.post_send),
                post_recv: transmute::<Op, PostRecv>(ops.post_recv),
                poll_cq: transmute::<Op, PollCq>(ops.poll_cq),
                req_notify_cq: transmute::<Op, ReqNotifyCq>(ops.req_notify_cq),
                functions,
                context,
                gid,
                gid_index,
            })
        }
    }
}

impl<'a> QpConnection<'a> {
    /// Sends with SEND, or with WRITE and an immediate. `exchange` trades this end's address for the peer's.
    pub fn new(
        device: &'a Device,
        operation: Operation,
        exchange: impl FnOnce(Address) -> Result<Address>,
    ) -> Result<Self> {
        let (mut connection, own) = Self::create(device, operation)?;
        connection.peer = exchange(own)?;
        connection.connect()?;
        (0..RECEIVES).try_for_each(|_| connection.post_receive())?;
        rustix::io::ioctl_fionbio(&connection, true)?;
        connection.arm().map(|()| connection)
    }

    fn create(device: &'a Device, operation: Operation) -> Result<(Self, Address)> {
        let Device { functions, context, pd, .. } = device;
        let buffers = Box::into_raw(Box::new(Buffers { incoming: [0; _], outgoing: [0; _] }));
        let opcode = if operation == Operation::Write { IBV_WR_RDMA_WRITE_WITH_IMM } else { IBV_WR_SEND };
        let cap = ibv_qp_cap {
            max_send_wr: 4 * SIGNAL_INTERVAL,
            max_recv_wr: RECEIVES,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        // SAFETY: each pointer is the library's and checked, and the buffers are never freed.
        unsafe {
            let mr = (functions.ibv_reg_mr)(*pd, buffers.cast(), size_of::<Buffers>(), ACCESS);
            let ibv_mr { lkey, rkey, .. } = *created("ibv_reg_mr", mr)?;
            let channel = created("ibv_create_comp_channel", (functions.ibv_create_comp_channel)(*context))?;
            let cq = (functions.ibv_create_cq)(*context, 2 * RECEIVES, ptr::null_mut(), channel, 0);
            let cq = created("ibv_create_cq", cq)?;
            let qp_type = QpType::Rc as u32;
            let mut attributes =
                ibv_qp_init_attr { send_cq: cq, recv_cq: cq, cap, qp_type, ..Default::default() };
            let qp = created("ibv_create_qp", (functions.ibv_create_qp)(*pd, &mut attributes))?;
            let own = Address { gid: device.gid.raw, qpn: (*qp).qp_num, incoming: buffers as u64, rkey };
            Ok((
                Self { device, channel, cq, qp, buffers, lkey, opcode, peer: Address::default(), posted: 0 },
                own,
            ))
        }
    }

    /// Moves the QP to RTS, with perftest's timeout and retry counts.
    fn connect(&self) -> Result<()> {
        let (dgid, sgid_index) = (ibv_gid { raw: self.peer.gid }, self.device.gid_index);
        let grh = ibv_global_route { dgid, sgid_index, hop_limit: 64, ..Default::default() };
        let attributes = ibv_qp_attr {
            port_num: 1,
            qp_access_flags: ACCESS,
            path_mtu: Mtu::Mtu256 as u32,
            dest_qp_num: self.peer.qpn,
            ah_attr: ibv_ah_attr { grh, is_global: 1, port_num: 1, ..Default::default() },
            min_rnr_timer: 12,
            timeout: 14,
            retry_cnt: 7,
            rnr_retry: 7,
            ..Default::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        for (state, mask) in [
            (QpState::Init, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
            (QpState::Rtr, path | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
            (QpState::Rts, retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC),
        ] {
            let attributes = ibv_qp_attr { qp_state: state as u32, ..attributes };
            // SAFETY: the QP is the library's.
            let result =
                unsafe { (self.device.functions.ibv_modify_qp)(self.qp, &attributes, IBV_QP_STATE | mask) };
            check("ibv_modify_qp", result)?;
        }
        Ok(())
    }

    /// Sends a message. The peer must have answered the previous one, whose buffer this reuses.
    pub fn post(&mut self, message: &Message) -> Result<()> {
        self.posted = (self.posted + 1) % SIGNAL_INTERVAL;
        let sge = self.sge(MESSAGE_BYTES);
        let request = ibv_send_wr {
            sg_list: &sge,
            num_sge: 1,
            opcode: self.opcode,
            send_flags: if self.posted == 0 { SendFlags::SIGNALED.bits() } else { 0 },
            wr: send_wr_remote {
                rdma: send_wr_rdma { remote_addr: self.peer.incoming, rkey: self.peer.rkey },
            },
            ..Default::default()
        };
        // SAFETY: the buffer is ours, and the peer has received its previous contents. The request outlives
        // the call.
        check("ibv_post_send", unsafe {
            (*self.buffers).outgoing = *message;
            (self.device.post_send)(self.qp, &request, &mut ptr::null())
        })
    }

    /// Takes the channel's event, rearms the CQ and drains it, in the order that `ibv_get_cq_event(3)` shows.
    pub fn handle_event(&mut self) -> Result<Option<Message>> {
        let Functions { ibv_get_cq_event, ibv_ack_cq_events, .. } = self.device.functions;
        // SAFETY: the channel is the library's, and the results go to temporaries.
        if unsafe { ibv_get_cq_event(self.channel, &mut ptr::null_mut(), &mut ptr::null_mut()) } != 0 {
            let error = io::Error::last_os_error();
            ensure!(error.kind() == io::ErrorKind::WouldBlock, "ibv_get_cq_event: {error}");
            return Ok(None);
        }
        // SAFETY: the event was that of the channel's one CQ.
        unsafe { ibv_ack_cq_events(self.cq, 1) };
        self.arm()?;
        self.drain()
    }

    fn drain(&self) -> Result<Option<Message>> {
        let (mut completions, mut message) = ([ibv_wc::default(); POLL_BATCH], None);
        loop {
            // SAFETY: there is room for that many completions.
            let count =
                unsafe { (self.device.poll_cq)(self.cq, POLL_BATCH as c_int, completions.as_mut_ptr()) };
            let count = usize::try_from(count).context("ibv_poll_cq failed")?;
            if count == 0 {
                return Ok(message);
            }
            for &ibv_wc { status, opcode, .. } in &completions[..count] {
                ensure!(status == Status::Success as u32, "a request completed with status {status}");
                if opcode & CompletionKind::Receive as u32 != 0 {
                    // SAFETY: the device has finished with the buffer until the peer gets an answer.
                    message = Some(unsafe { (*self.buffers).incoming });
                    self.post_receive()?;
                }
            }
        }
    }

    fn post_receive(&self) -> Result<()> {
        let sge = self.sge(0);
        let request = ibv_recv_wr { sg_list: &sge, num_sge: 1, ..Default::default() };
        // SAFETY: the QP is the library's, and the request outlives the call.
        check("ibv_post_recv", unsafe { (self.device.post_recv)(self.qp, &request, &mut ptr::null()) })
    }

    fn arm(&self) -> Result<()> {
        // SAFETY: the CQ is the library's.
        check("ibv_req_notify_cq", unsafe { (self.device.req_notify_cq)(self.cq, 0) })
    }

    fn sge(&self, offset: usize) -> Sge {
        Sge { addr: self.buffers as u64 + offset as u64, length: MESSAGE_BYTES as u32, lkey: Lkey(self.lkey) }
    }
}

impl AsFd for QpConnection<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel and its descriptor are never closed.
        unsafe { BorrowedFd::borrow_raw((*self.channel).fd) }
    }
}

fn created<T>(verb: &'static str, object: *mut T) -> Result<*mut T> {
    if object.is_null() { Err(io::Error::last_os_error()).context(verb) } else { Ok(object) }
}

fn check(verb: &'static str, result: c_int) -> Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(result)).context(verb) }
}
