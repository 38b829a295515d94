//! The library in a program's process. Each test is the function of that name in `tests/clients/guest.c`.

use crate::Site;

fn run(test: &str) {
    let site = Site::one_host().with("guest");
    site.call("guest").arg(test).succeeds();
    site.call("guest").arg(test).env("URXE_IO", "sockets").env("URXE_STRICT", "1").succeeds();
}

tests_in_c! {
    every_call_works_on_a_stack_of_32_kib,
    a_signal_handler_may_exit_whatever_it_interrupts,
    a_child_of_vfork_may_close_everything_and_exit,
    only_a_wait_for_an_event_is_a_cancellation_point,
    a_polling_thread_may_be_cancelled_at_any_instruction,
    the_process_ends_with_its_last_own_thread,
    after_its_descriptors_are_closed_the_device_leaves_new_ones_alone,
    marking_descriptors_for_exec_keeps_the_device,
    the_settings_of_the_process_and_the_thread_stay_as_they_were,
    a_signal_that_the_program_blocks_later_waits_for_it,
    a_profilers_signals_fail_no_call,
}
