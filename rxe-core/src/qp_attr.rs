//! Queue pair types, states and attributes.

use crate::{Access, AddressVector, Limits, Mtu, Psn, Qpn, Result, ensure};

/// A queue pair's transport. The values are those of libibverbs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QpType {
    /// Reliable connected.
    Rc = 2,
    /// Unreliable connected.
    Uc = 3,
    /// Unreliable datagram.
    Ud = 4,
    /// The sending end of an extended reliable connection.
    XrcSend = 9,
    /// The receiving end of an extended reliable connection.
    XrcRecv = 10,
}

impl QpType {
    pub(crate) fn is_reliable(self) -> bool {
        !matches!(self, Self::Uc | Self::Ud)
    }
}

/// A queue pair's state. The values are those of libibverbs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum QpState {
    /// Accepts no work requests.
    #[default]
    Reset = 0,
    /// Accepts receives only.
    Init = 1,
    /// Ready to receive.
    Rtr = 2,
    /// Ready to send.
    Rts = 3,
    /// Send queue drain: begins no new request.
    Sqd = 4,
    /// Send queue error, on UD and UC: flushes sends and still receives.
    Sqe = 5,
    /// Flushes all work.
    Error = 6,
}

/// The sizes of a queue pair's queues.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QpCapacity {
    /// Requests in the send queue.
    pub max_send_wr: u32,
    /// Requests in the receive queue.
    pub max_recv_wr: u32,
    /// Scatter/gather entries in a send request.
    pub max_send_sge: u32,
    /// Scatter entries in a receive.
    pub max_recv_sge: u32,
    /// Bytes in an inline request.
    pub max_inline_data: u32,
}

impl QpCapacity {
    pub(crate) fn check(&self, limits: &Limits) -> Result<()> {
        for (name, asked, most) in [
            ("max_send_wr", self.max_send_wr, limits.work_requests),
            ("max_recv_wr", self.max_recv_wr, limits.work_requests),
            ("max_send_sge", self.max_send_sge, limits.sges),
            ("max_recv_sge", self.max_recv_sge, limits.sges),
            ("max_inline_data", self.max_inline_data, limits.inline_data),
        ] {
            ensure!(asked <= most, EINVAL, "{name} is {asked}, and the most is {most}");
        }
        Ok(())
    }
}

/// Lists each attribute once: for queries, for changes, and as a bit for the transition rules.
macro_rules! attributes {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $initial:expr, $flag:ident = $bit:literal;)+) => {
        /// A queue pair's attributes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct QpAttr {
            /// The state.
            pub state: QpState,
            /// True in the SQD state while requests are still in progress.
            pub draining: bool,
            /// The sizes of the QP's queues.
            pub capacity: QpCapacity,
            $($(#[$doc])* pub $name: $type,)+
        }

        impl QpAttr {
            pub(crate) fn new(capacity: QpCapacity) -> Self {
                Self { state: QpState::Reset, draining: false, capacity, $($name: $initial,)+ }
            }
        }

        /// A change of state or attributes. Each transition needs some attributes and allows others,
        /// as `ibv_modify_qp(3)` lists them.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct QpChange {
            /// The next state.
            pub state: Option<QpState>,
            /// The state that the QP must be in.
            pub current_state: Option<QpState>,
            $($(#[$doc])* pub $name: Option<$type>,)+
        }

        impl QpChange {
            /// A change to `state`, with no attributes yet.
            pub fn to(state: QpState) -> Self {
                Self { state: Some(state), ..Self::default() }
            }

            $($(#[$doc])* #[must_use] pub fn $name(self, $name: $type) -> Self {
                Self { $name: Some($name), ..self }
            })+

            pub(crate) fn mask(&self) -> Mask {
                let mut mask = Mask::empty();
                mask.set(Mask::CUR_STATE, self.current_state.is_some());
                $(mask.set(Mask::$flag, self.$name.is_some());)+
                mask
            }

            pub(crate) fn apply(&self, attr: &mut QpAttr) {
                // `unwrap_or` compiles to vector selects, whose results valgrind takes for uninitialised.
                $(if let Some(value) = self.$name {
                    attr.$name = value;
                })+
            }
        }

        bitflags::bitflags! {
            /// Named as in libibverbs, since refusals print them.
            #[derive(Clone, Copy, Debug, PartialEq, Eq)]
            pub(crate) struct Mask: u32 {
                const CUR_STATE = 1;
                $(const $flag = 1 << $bit;)+
            }
        }
    };
}

attributes! {
    /// Whether to raise an event once the send queue has drained.
    notify_drained: bool = false, EN_SQD_ASYNC_NOTIFY = 1;
    /// What the peer may do through this QP.
    access: Access = Access::empty(), ACCESS_FLAGS = 2;
    /// The partition key's index, which is 0.
    pkey_index: u16 = 0, PKEY_INDEX = 3;
    /// The port's number, which is 1.
    port: u8 = 1, PORT = 4;
    /// The key that incoming datagrams must carry.
    qkey: u32 = 0, QKEY = 5;
    /// The peer's address.
    address: AddressVector = AddressVector::new(std::net::Ipv6Addr::UNSPECIFIED.into(), 0), AV = 6;
    /// The largest payload of a packet.
    path_mtu: Mtu = Mtu::default(), PATH_MTU = 7;
    /// The wait for an ACK is 4.096 µs × 2 to this power, and at least 16 ms. Zero waits for ever.
    timeout: u8 = 0, TIMEOUT = 8;
    /// How often to try again after a timeout, 0 to 7.
    retry_count: u8 = 0, RETRY_CNT = 9;
    /// How often to try again when the peer has no receive, 0 to 6, or 7 for ever.
    rnr_retry: u8 = 0, RNR_RETRY = 10;
    /// The PSN of the peer's next request.
    rq_psn: Psn = Psn::default(), RQ_PSN = 11;
    /// How many reads and atomics may be in flight to the peer.
    max_rd_atomic: u8 = 0, MAX_QP_RD_ATOMIC = 12;
    /// The code for how long a peer must wait after an RNR NAK, 0 to 31.
    min_rnr_timer: u8 = 0, MIN_RNR_TIMER = 13;
    /// The PSN of the next request.
    sq_psn: Psn = Psn::default(), SQ_PSN = 14;
    /// How many reads and atomics the peer may have in flight.
    max_dest_rd_atomic: u8 = 0, MAX_DEST_RD_ATOMIC = 15;
    /// The peer's QP.
    dest_qpn: Qpn = Qpn::default(), DEST_QPN = 16;
}
