//! The rules of librdmacm. Each test is the function of that name in `tests/clients/cm_rules.c`.

use urxe_tests::{Host, Program};

use crate::Site;

#[test]
fn every_rdma_function_of_the_systems_library_is_ours() {
    let names = |library: &str| {
        let nm = Program::new("nm --dynamic --defined-only --just-symbols --without-symbol-versions");
        nm.arg(library).succeeds().stdout
    };
    let host = Host::alone();
    let ours = names(&host.library());
    let theirs = names(Program::new("cc -print-file-name=librdmacm.so").succeeds().stdout.trim_end());
    let wanted: Vec<_> = theirs.lines().filter(|name| name.starts_with("rdma_")).collect();
    assert!(wanted.contains(&"rdma_connect"));
    for name in wanted {
        assert!(ours.lines().any(|own| own == name), "{name} is left to the system");
    }
}

fn run(test: &str) {
    let site = Site::one_host().with("cm_rules");
    site.call("cm_rules").arg(test).succeeds();
    site.on_ipv6().call("cm_rules").arg(test).env("URXE_IO", "sockets").succeeds();
}

tests_in_c! {
    a_connection_carries_what_each_side_asked_for,
    a_rejection_gives_its_reason_and_fails_the_qp,
    destroying_a_listener_rejects_the_requests_that_wait,
    a_request_past_the_backlog_comes_when_there_is_room,
    a_program_may_keep_its_qps_to_itself,
    a_datagram_service_answers_with_its_qp_or_a_status,
    a_port_is_held_until_its_id_goes,
    ids_that_reuse_an_address_share_it_until_one_listens,
    the_ipv6_wildcard_takes_ipv4_unless_told_not_to,
    port_zero_gets_a_port_that_can_be_reached,
    a_channel_is_readable_while_it_holds_an_event,
    destroying_an_id_waits_for_its_events_to_be_acknowledged,
    a_wait_ends_with_a_signal_or_a_cancellation,
    a_wait_that_comes_just_after_the_channel_has_gone_does_not_fail,
    a_synchronous_id_holds_the_event_of_its_last_call,
    a_qp_takes_the_srq_of_its_id,
    names_resolve_and_programs_write_events_in_order,
    an_rsocket_connects_without_blocking,
    calls_out_of_turn_are_invalid,
    a_request_has_no_event_until_it_is_accepted,
    destroying_a_channel_destroys_its_ids,
    a_conflict_with_a_wildcard_has_its_own_error,
    the_default_pd_goes_with_the_last_id,
    many_ids_with_unread_events_on_one_port_are_destroyed_one_by_one,
}
