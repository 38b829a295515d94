//! The public parts of libibverbs' objects, and the tables through which its inline functions call.

use std::ffi::{c_char, c_int, c_void};

use libc::{pthread_cond_t, pthread_mutex_t};

/// A function in a table, or null for a verb that the device lacks.
pub type Op = *const ();

c_types! {
    struct ibv_device {
        _ops: [Op; 2],
        node_type: u32,
        transport_type: u32,
        name: [c_char; 64],
        dev_name: [c_char; 64],
        dev_path: [c_char; 256],
        ibdev_path: [c_char; 256],
    }

    struct ibv_context_ops {
        _compat_query_device: Op,
        _compat_query_port: Op,
        _unused_1: [Op; 5] as "",
        alloc_mw: Op,
        bind_mw: Op,
        dealloc_mw: Op,
        _compat_create_cq: Op,
        poll_cq: Op,
        req_notify_cq: Op,
        _unused_2: [Op; 7] as "",
        post_srq_recv: Op,
        _unused_3: [Op; 4] as "",
        post_send: Op,
        post_recv: Op,
        _unused_4: [Op; 5] as "",
    }

    struct ibv_context {
        device: *mut ibv_device,
        ops: ibv_context_ops,
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
        mutex: pthread_mutex_t,
        abi_compat: usize,
    }

    struct ibv_pd {
        context: *mut ibv_context,
        handle: u32,
    }

    struct ibv_td {
        context: *mut ibv_context,
    }

    struct ibv_xrcd {
        context: *mut ibv_context,
    }

    struct ibv_mr {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        addr: *mut u8,
        length: usize,
        handle: u32,
        lkey: u32,
        rkey: u32,
    }

    struct ibv_mw {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        rkey: u32,
        handle: u32,
        mw_type: u32 as "type",
    }

    struct ibv_dm {
        context: *mut ibv_context,
        memcpy_to_dm: Op,
        memcpy_from_dm: Op,
        comp_mask: u32,
        handle: u32,
    }

    struct ibv_ah {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        handle: u32,
    }

    struct ibv_comp_channel {
        context: *mut ibv_context,
        fd: c_int,
        refcnt: c_int,
    }

    struct ibv_cq {
        context: *mut ibv_context,
        channel: *mut ibv_comp_channel,
        cq_context: *mut c_void,
        handle: u32,
        cqe: c_int,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        comp_events_completed: u32,
        async_events_completed: u32,
    }

    struct ibv_cq_ex {
        base: ibv_cq as "",
        comp_mask: u32,
        status: u32,
        wr_id: u64,
        start_poll: Op,
        next_poll: Op,
        end_poll: Op,
        read_opcode: Op,
        read_vendor_err: Op,
        read_byte_len: Op,
        read_imm_data: Op,
        read_qp_num: Op,
        read_src_qp: Op,
        read_wc_flags: Op,
        read_slid: Op,
        read_sl: Op,
        read_dlid_path_bits: Op,
        read_completion_ts: Op,
        read_cvlan: Op,
        read_flow_tag: Op,
        read_tm_info: Op,
        read_completion_wallclock_ns: Op,
    }

    struct ibv_srq {
        context: *mut ibv_context,
        srq_context: *mut c_void,
        pd: *mut ibv_pd,
        handle: u32,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        events_completed: u32,
    }

    struct ibv_qp {
        context: *mut ibv_context,
        qp_context: *mut c_void,
        pd: *mut ibv_pd,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        handle: u32,
        qp_num: u32,
        state: u32,
        qp_type: u32,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        events_completed: u32,
    }

    struct ibv_qp_ex {
        qp_base: ibv_qp,
        comp_mask: u64,
        wr_id: u64,
        wr_flags: u32,
        wr_atomic_cmp_swp: Op,
        wr_atomic_fetch_add: Op,
        wr_bind_mw: Op,
        wr_local_inv: Op,
        wr_rdma_read: Op,
        wr_rdma_write: Op,
        wr_rdma_write_imm: Op,
        wr_send: Op,
        wr_send_imm: Op,
        wr_send_inv: Op,
        wr_send_tso: Op,
        wr_set_ud_addr: Op,
        wr_set_xrc_srqn: Op,
        wr_set_inline_data: Op,
        wr_set_inline_data_list: Op,
        wr_set_sge: Op,
        wr_set_sge_list: Op,
        wr_start: Op,
        wr_complete: Op,
        wr_abort: Op,
        wr_atomic_write: Op,
        wr_flush: Op where newer,
    }
}
