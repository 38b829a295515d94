//! Work requests and completions.

use std::ffi::c_int;

use urxe::verbs::Sge;

use super::*;

c_types! {
    struct ibv_data_buf {
        addr: *const u8,
        length: usize,
    }

    struct ibv_recv_wr {
        wr_id: u64,
        next: *const ibv_recv_wr,
        sg_list: *const Sge,
        num_sge: c_int,
    }

    struct ibv_send_wr {
        wr_id: u64,
        next: *const ibv_send_wr,
        sg_list: *const Sge,
        num_sge: c_int,
        opcode: u32,
        send_flags: u32,
        imm_data: u32,
        wr: send_wr_remote,
        remote_srqn: u32 as "qp_type.xrc.remote_srqn",
        bind_mw: send_wr_bind,
    }

    union send_wr_remote as "__typeof__(((struct ibv_send_wr *)0)->wr)" {
        rdma: send_wr_rdma,
        atomic: send_wr_atomic,
        ud: send_wr_ud,
    }

    struct send_wr_rdma as "__typeof__(((struct ibv_send_wr *)0)->wr.rdma)" {
        remote_addr: u64,
        rkey: u32,
    }

    struct send_wr_atomic as "__typeof__(((struct ibv_send_wr *)0)->wr.atomic)" {
        remote_addr: u64,
        compare_add: u64,
        swap: u64,
        rkey: u32,
    }

    struct send_wr_ud as "__typeof__(((struct ibv_send_wr *)0)->wr.ud)" {
        ah: *mut ibv_ah,
        remote_qpn: u32,
        remote_qkey: u32,
    }

    struct send_wr_bind as "__typeof__(((struct ibv_send_wr *)0)->bind_mw)" {
        mw: *mut ibv_mw,
        rkey: u32,
        bind_info: ibv_mw_bind_info,
    }

    struct ibv_mw_bind_info {
        mr: *mut ibv_mr,
        addr: u64,
        length: u64,
        mw_access_flags: u32,
    }

    struct ibv_mw_bind {
        wr_id: u64,
        send_flags: u32,
        bind_info: ibv_mw_bind_info,
    }

    struct ibv_wc {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
    }
}

#[test]
fn the_rust_apis_sge_is_that_of_the_systems_header() {
    use std::mem::offset_of;

    let facts = [
        ("sizeof(struct ibv_sge)", size_of::<Sge>()),
        ("offsetof(struct ibv_sge, addr)", offset_of!(Sge, addr)),
        ("offsetof(struct ibv_sge, length)", offset_of!(Sge, length)),
        ("offsetof(struct ibv_sge, lkey)", offset_of!(Sge, lkey)),
    ];
    let facts = facts.map(|(name, value)| layout::Constant { name, value: value as i128, newer: false });
    layout::assert_matches_headers(HEADER, &[], &facts);
}
