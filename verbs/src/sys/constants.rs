//! libibverbs' constants, except where a type of the Rust API already has the same values.

c_constants! {
    u32 {
        IBV_NODE_CA = 1,
        IBV_TRANSPORT_IB = 0,
        IBV_FORK_UNNEEDED = 2,
        IBV_ATOMIC_HCA = 1,

        IBV_DEVICE_CURR_QP_STATE_MOD = 1 << 7,
        IBV_DEVICE_PORT_ACTIVE_EVENT = 1 << 10,
        IBV_DEVICE_SYS_IMAGE_GUID = 1 << 11,
        IBV_DEVICE_RC_RNR_NAK_GEN = 1 << 12,
        IBV_DEVICE_SRQ_RESIZE = 1 << 13,
        IBV_DEVICE_MEM_WINDOW = 1 << 17,
        IBV_DEVICE_XRC = 1 << 20,
        IBV_DEVICE_MEM_MGT_EXTENSIONS = 1 << 21,
        IBV_DEVICE_MEM_WINDOW_TYPE_2B = 1 << 24,

        IBV_ODP_SUPPORT = 1,
        IBV_ODP_SUPPORT_IMPLICIT = 1 << 1,
        IBV_ODP_SUPPORT_SEND = 1,
        IBV_ODP_SUPPORT_RECV = 1 << 1,
        IBV_ODP_SUPPORT_WRITE = 1 << 2,
        IBV_ODP_SUPPORT_READ = 1 << 3,
        IBV_ODP_SUPPORT_ATOMIC = 1 << 4,
        IBV_ODP_SUPPORT_SRQ_RECV = 1 << 5,
        IBV_ODP_SUPPORT_FLUSH = 1 << 6; newer,
        IBV_ODP_SUPPORT_ATOMIC_WRITE = 1 << 7; newer,

        IBV_PORT_DOWN = 1,
        IBV_PORT_ACTIVE = 4,
        IBV_PORT_CM_SUP = 1 << 16,
        IBV_PORT_IP_BASED_GIDS = 1 << 26,
        IBV_GID_TYPE_IB = 0,
        IBV_GID_TYPE_ROCE_V2 = 2,
        IBV_VALUES_MASK_RAW_CLOCK = 1,

        IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS = 1,
        IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT = 1 << 1,
        IBV_XRCD_INIT_ATTR_FD = 1,
        IBV_XRCD_INIT_ATTR_OFLAGS = 1 << 1,

        IBV_ACCESS_HUGETLB = 1 << 7,
        IBV_ACCESS_OPTIONAL_RANGE = 0x3ff << 20,
        IBV_REREG_MR_CHANGE_TRANSLATION = 1,
        IBV_REREG_MR_CHANGE_PD = 1 << 1,
        IBV_REREG_MR_CHANGE_ACCESS = 1 << 2,
        IBV_REREG_MR_FLAGS_SUPPORTED = 0b111,
        IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE = 1,
        IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT = 2,
        IBV_ADVISE_MR_FLAG_FLUSH = 1,
        IBV_REG_MR_MASK_IOVA = 1; newer,
        IBV_REG_MR_MASK_ADDR = 1 << 1; newer,
        IBV_REG_MR_MASK_BUF = 1 << 5; newer,
        IBV_DM_MASK_HANDLE = 1,

        IBV_CQ_INIT_ATTR_MASK_FLAGS = 1,
        IBV_CQ_INIT_ATTR_MASK_PD = 1 << 1,
        IBV_CREATE_CQ_ATTR_SINGLE_THREADED = 1,
        IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN = 1 << 1,
        IBV_CQ_ATTR_MODERATE = 1,
        IBV_WC_STANDARD_FLAGS = 0x7f,
        IBV_WC_EX_WITH_COMPLETION_TIMESTAMP = 1 << 7,
        IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK = 1 << 11,
        IBV_WC_GRH = 1,
        IBV_WC_WITH_IMM = 1 << 1,
        IBV_WC_WITH_INV = 1 << 3,

        IBV_SRQT_BASIC = 0,
        IBV_SRQT_XRC = 1,
        IBV_SRQ_MAX_WR = 1,
        IBV_SRQ_LIMIT = 1 << 1,
        IBV_SRQ_INIT_ATTR_TYPE = 1,
        IBV_SRQ_INIT_ATTR_PD = 1 << 1,
        IBV_SRQ_INIT_ATTR_XRCD = 1 << 2,
        IBV_SRQ_INIT_ATTR_CQ = 1 << 3,

        IBV_QP_INIT_ATTR_PD = 1,
        IBV_QP_INIT_ATTR_XRCD = 1 << 1,
        IBV_QP_INIT_ATTR_CREATE_FLAGS = 1 << 2,
        IBV_QP_INIT_ATTR_SEND_OPS_FLAGS = 1 << 6,
        IBV_QP_CREATE_BLOCK_SELF_MCAST_LB = 1 << 1,
        IBV_QP_OPEN_ATTR_NUM = 1,
        IBV_QP_OPEN_ATTR_XRCD = 1 << 1,
        IBV_QP_OPEN_ATTR_CONTEXT = 1 << 2,
        IBV_QP_OPEN_ATTR_TYPE = 1 << 3,

        IBV_QP_STATE = 1,
        IBV_QP_CUR_STATE = 1 << 1,
        IBV_QP_EN_SQD_ASYNC_NOTIFY = 1 << 2,
        IBV_QP_ACCESS_FLAGS = 1 << 3,
        IBV_QP_PKEY_INDEX = 1 << 4,
        IBV_QP_PORT = 1 << 5,
        IBV_QP_QKEY = 1 << 6,
        IBV_QP_AV = 1 << 7,
        IBV_QP_PATH_MTU = 1 << 8,
        IBV_QP_TIMEOUT = 1 << 9,
        IBV_QP_RETRY_CNT = 1 << 10,
        IBV_QP_RNR_RETRY = 1 << 11,
        IBV_QP_RQ_PSN = 1 << 12,
        IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13,
        IBV_QP_MIN_RNR_TIMER = 1 << 15,
        IBV_QP_SQ_PSN = 1 << 16,
        IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17,
        IBV_QP_PATH_MIG_STATE = 1 << 18,
        IBV_QP_DEST_QPN = 1 << 20,
        IBV_MIG_MIGRATED = 0,

        IBV_WR_RDMA_WRITE = 0,
        IBV_WR_RDMA_WRITE_WITH_IMM = 1,
        IBV_WR_SEND = 2,
        IBV_WR_SEND_WITH_IMM = 3,
        IBV_WR_RDMA_READ = 4,
        IBV_WR_ATOMIC_CMP_AND_SWP = 5,
        IBV_WR_ATOMIC_FETCH_AND_ADD = 6,
        IBV_WR_LOCAL_INV = 7,
        IBV_WR_BIND_MW = 8,
        IBV_WR_SEND_WITH_INV = 9,
        IBV_WR_ATOMIC_WRITE = 15,
        IBV_SEND_INLINE = 1 << 3,
    }
    u64 {
        IBV_QP_EX_WITH_RDMA_WRITE = 1,
        IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM = 1 << 1,
        IBV_QP_EX_WITH_SEND = 1 << 2,
        IBV_QP_EX_WITH_SEND_WITH_IMM = 1 << 3,
        IBV_QP_EX_WITH_RDMA_READ = 1 << 4,
        IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP = 1 << 5,
        IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD = 1 << 6,
        IBV_QP_EX_WITH_LOCAL_INV = 1 << 7,
        IBV_QP_EX_WITH_BIND_MW = 1 << 8,
        IBV_QP_EX_WITH_SEND_WITH_INV = 1 << 9,
        IBV_QP_EX_WITH_FLUSH = 1 << 11; newer,
        IBV_QP_EX_WITH_ATOMIC_WRITE = 1 << 12,
    }
    u8 {
        IBV_LINK_LAYER_INFINIBAND = 1,
        IBV_LINK_LAYER_ETHERNET = 2,
        IBV_QPF_GRH_REQUIRED = 1,
        IBV_FLUSH_GLOBAL = 1; newer,
        IBV_FLUSH_PERSISTENT = 1 << 1; newer,
        IBV_FLUSH_MR = 1; newer,
    }
    i32 {
        IBV_REREG_MR_ERR_INPUT = -1,
        IBV_REREG_MR_ERR_CMD = -4,
    }
}

#[test]
fn the_rust_apis_values_are_those_of_the_systems_header() {
    use urxe::verbs::{Access as A, CompletionKind as C, EventKind as E, QpState as Q, Status as S, *};

    macro_rules! constants {
        ($($name:ident = $value:expr),*) => {
            [$(super::layout::Constant {
                name: concat!("IBV_", stringify!($name)),
                value: $value as i128,
                newer: stringify!($name).contains("_FLUSH"),
            }),*]
        };
    }
    let constants = constants! {
        ACCESS_LOCAL_WRITE = A::LOCAL_WRITE.bits(), ACCESS_REMOTE_WRITE = A::REMOTE_WRITE.bits(),
        ACCESS_REMOTE_READ = A::REMOTE_READ.bits(), ACCESS_REMOTE_ATOMIC = A::REMOTE_ATOMIC.bits(),
        ACCESS_MW_BIND = A::MW_BIND.bits(), ACCESS_ZERO_BASED = A::ZERO_BASED.bits(),
        ACCESS_ON_DEMAND = A::ON_DEMAND.bits(), ACCESS_FLUSH_GLOBAL = A::FLUSH_GLOBAL.bits(),
        ACCESS_FLUSH_PERSISTENT = A::FLUSH_PERSISTENT.bits(),

        SEND_FENCE = SendFlags::FENCE.bits(), SEND_SIGNALED = SendFlags::SIGNALED.bits(),
        SEND_SOLICITED = SendFlags::SOLICITED.bits(), MTU_256 = Mtu::Mtu256, MTU_4096 = Mtu::Mtu4096,
        MW_TYPE_1 = WindowType::One, MW_TYPE_2 = WindowType::Two,

        QPT_RC = QpType::Rc, QPT_UC = QpType::Uc, QPT_UD = QpType::Ud, QPT_XRC_SEND = QpType::XrcSend,
        QPT_XRC_RECV = QpType::XrcRecv, QPS_RESET = Q::Reset, QPS_INIT = Q::Init, QPS_RTR = Q::Rtr,
        QPS_RTS = Q::Rts, QPS_SQD = Q::Sqd, QPS_SQE = Q::Sqe, QPS_ERR = Q::Error,

        WC_SEND = C::Send, WC_RDMA_WRITE = C::Write, WC_RDMA_READ = C::Read, WC_COMP_SWAP = C::CompareSwap,
        WC_FETCH_ADD = C::FetchAdd, WC_BIND_MW = C::Bind, WC_LOCAL_INV = C::LocalInvalidate,
        WC_FLUSH = C::Flush, WC_ATOMIC_WRITE = C::AtomicWrite, WC_RECV = C::Receive,
        WC_RECV_RDMA_WITH_IMM = C::ReceiveWrite,

        WC_SUCCESS = S::Success, WC_LOC_LEN_ERR = S::LocalLengthError,
        WC_LOC_QP_OP_ERR = S::LocalQpOperationError, WC_LOC_PROT_ERR = S::LocalProtectionError,
        WC_WR_FLUSH_ERR = S::Flushed, WC_MW_BIND_ERR = S::BindError, WC_BAD_RESP_ERR = S::BadResponse,
        WC_LOC_ACCESS_ERR = S::LocalAccessError, WC_REM_INV_REQ_ERR = S::RemoteInvalidRequest,
        WC_REM_ACCESS_ERR = S::RemoteAccessError, WC_REM_OP_ERR = S::RemoteOperationError,
        WC_RETRY_EXC_ERR = S::RetryExceeded, WC_RNR_RETRY_EXC_ERR = S::RnrRetryExceeded,

        EVENT_CQ_ERR = E::CqError, EVENT_QP_FATAL = E::QpFatal, EVENT_QP_REQ_ERR = E::QpRequestError,
        EVENT_QP_ACCESS_ERR = E::QpAccessError, EVENT_COMM_EST = E::CommunicationEstablished,
        EVENT_SQ_DRAINED = E::SendQueueDrained, EVENT_DEVICE_FATAL = E::DeviceFatal,
        EVENT_PORT_ACTIVE = E::PortActive, EVENT_PORT_ERR = E::PortError,
        EVENT_SRQ_LIMIT_REACHED = E::SrqLimitReached, EVENT_QP_LAST_WQE_REACHED = E::LastWqeReached,
        EVENT_LID_CHANGE = E::LidChange, EVENT_GID_CHANGE = E::GidChange
    };
    super::layout::assert_matches_headers(super::HEADER, &[], &constants);
}
