//! The table of extended verbs, which lies just before an `ibv_context` and grows downwards.

use super::Op;

c_types! {
    /// The members that newer releases put in front are absent, which their inline functions learn from `sz`.
    struct verbs_context {
        query_port: Op,
        advise_mr: Op,
        alloc_null_mr: Op,
        read_counters: Op,
        attach_counters_point_flow: Op,
        create_counters: Op,
        destroy_counters: Op,
        reg_dm_mr: Op,
        alloc_dm: Op,
        free_dm: Op,
        modify_flow_action_esp: Op,
        destroy_flow_action: Op,
        create_flow_action_esp: Op,
        modify_qp_rate_limit: Op,
        alloc_parent_domain: Op,
        dealloc_td: Op,
        alloc_td: Op,
        modify_cq: Op,
        post_srq_ops: Op,
        destroy_rwq_ind_table: Op,
        create_rwq_ind_table: Op,
        destroy_wq: Op,
        modify_wq: Op,
        create_wq: Op,
        query_rt_values: Op,
        create_cq_ex: Op,
        private: Op as "priv",
        query_device_ex: Op,
        ibv_destroy_flow: Op,
        _placeholder_2: Op as "ABI_placeholder2",
        ibv_create_flow: Op,
        _placeholder_1: Op as "ABI_placeholder1",
        open_qp: Op,
        create_qp_ex: Op,
        get_srq_num: Op,
        create_srq_ex: Op,
        open_xrcd: Op,
        close_xrcd: Op,
        _placeholder_3: u64 as "_ABI_placeholder3",
        sz: usize,
    }
}

#[test]
fn the_table_ends_where_the_context_begins() {
    use super::layout::{Constant, assert_matches_headers};

    let distance = |member: &super::layout::Member| {
        let name = member.names[member.names.len() - 1];
        let c = format!("offsetof(struct verbs_context, context) - offsetof(struct verbs_context, {name})");
        Constant { name: c.leak(), value: (LAYOUTS[0].size - member.offset) as i128, newer: false }
    };
    let distances: Vec<_> = LAYOUTS[0].members.iter().map(distance).collect();
    assert_matches_headers(super::HEADER, &[], &distances);
}
