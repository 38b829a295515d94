//! The rules of the C ABI. Each test is the function of that name in a file of `tests/clients`.

use std::time::Duration;

use urxe_tests::{BACK_ENDS, Host};

fn run(client: &str, test: &str) {
    let host = Host::alone();
    host.compile(client, &["-rdynamic", "-libverbs"]);
    for io in BACK_ENDS {
        host.urxe(client).arg(test).env("URXE_IO", io).limit(Duration::from_secs(60)).succeeds();
    }
}

macro_rules! clients {
    ($($client:ident { $($test:ident,)* })*) => {$(
        mod $client {$(
            #[test]
            fn $test() {
                super::run(stringify!($client), stringify!($test));
            }
        )*}
    )*};
}

clients! {
    objects {
        an_object_in_use_is_busy,
        null_and_foreign_arguments_are_invalid,
        what_the_device_lacks_is_unsupported,
        the_limits_are_at_least_kernel_rxes_and_hold,
        a_query_gives_back_what_was_set,
        closing_a_context_destroys_its_objects,
        a_parent_domain_stands_for_its_protection_domain,
        an_xrc_domain_is_shared_by_its_file,
    }
    memory {
        memory_that_cannot_serve_is_a_fault,
        an_unmapped_on_demand_region_fails_the_request,
        an_unmapped_guarded_region_fails_the_request,
        a_region_answers_at_its_iova_until_deregistered,
        a_bound_window_keeps_its_region,
        device_memory_is_reached_from_zero,
    }
    unmapping {
        a_request_for_lost_pages_fails_and_one_line_names_the_region,
        pages_may_go_while_a_peer_writes_them,
        pages_that_stay_and_regions_that_lie_unused_see_no_change,
        on_demand_regions_work_where_the_kernel_may_not_copy,
    }
    exhaustion {
        objects_are_refused_and_traffic_goes_on,
        what_was_posted_before_memory_ran_out_completes,
        a_device_that_cannot_start_is_refused,
    }
    posting {
        bad_wr_is_the_first_request_not_posted,
        immediate_data_keeps_its_byte_order,
        a_batch_is_posted_whole_or_not_at_all,
        inline_data_is_copied_by_its_setter,
        a_timestamp_lies_between_post_and_poll,
        wall_clock_timestamps_never_go_back,
        a_datagram_is_answered_through_its_completion,
        posting_and_polling_do_not_allocate,
    }
    events {
        a_channel_is_readable_while_it_holds_an_event,
        nonblocking_descriptors_say_try_again,
        a_signal_interrupts_a_wait,
        a_waiting_thread_can_be_cancelled,
        only_a_solicited_message_wakes_who_asks_for_one,
        an_unread_event_goes_with_its_cq,
        destroying_a_cq_waits_for_its_events_to_be_acknowledged,
        destroying_a_qp_waits_for_its_events_to_be_acknowledged,
        an_srq_reports_its_limit_and_a_qps_last_wqe,
        moderation_holds_an_event_no_longer_than_its_period,
    }
    runtime {
        a_handler_with_sa_restart_interrupts_no_wait,
        one_signal_interrupts_a_wait_at_any_point,
        one_signal_interrupts_a_wait_that_another_has_restarted,
        a_handler_may_jump_out_of_a_wait,
        a_poller_needs_no_other_thread,
        posts_that_are_held_leave_before_their_region_goes,
        channels_are_never_writable,
        a_verb_under_way_never_touches_descriptors_that_replace_the_devices,
        a_thread_whose_events_keep_coming_can_be_cancelled,
        epoll_keeps_its_timeout_its_errors_and_its_other_descriptors,
        a_thread_that_leaves_its_event_loop_is_still_served,
        one_signal_interrupts_epoll_even_with_sa_restart,
        a_thread_in_epoll_can_be_cancelled,
        poll_keeps_its_timeout_its_errors_and_its_other_descriptors,
        one_signal_interrupts_poll_even_with_sa_restart,
        a_thread_in_poll_can_be_cancelled,
        threads_that_share_a_channel_miss_no_event,
        an_event_that_is_being_raised_goes_with_its_cq,
        a_post_leaves_though_an_event_is_never_read,
        a_stopped_sleeper_reads_its_answer_before_it_times_out,
        a_stopped_poller_reads_its_answer_before_it_times_out,
    }
    crowds {
        a_hundred_thousand_qps_outlast_loss_and_a_stopped_peer,
        many_threads_with_many_qps_outlast_loss_and_a_stopped_peer,
    }
    processes {
        a_child_of_a_busy_parent_queries_cleans_up_and_opens_afresh,
        an_executed_program_inherits_the_device_but_no_descriptor,
        neighbours_on_the_port_survive_each_others_death,
        closing_leaves_no_thread_or_descriptor,
        an_idle_device_takes_no_processor_and_little_memory,
    }
}
