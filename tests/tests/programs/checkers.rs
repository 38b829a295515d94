//! Programs under AddressSanitizer, ThreadSanitizer, valgrind and a debugger, with no setting of urxe's.

use std::fs;

use urxe_tests::{Host, repository};

const CORRECT: [&str; 4] = [
    "messages_of_every_kind",
    "buffers_come_back_by_a_flush_or_a_destroy",
    "one_thread_posts_and_another_polls",
    "an_id_with_a_qp",
];
const MISUSED_BUFFERS: [&str; 4] = [
    "writes_to_a_posted_receive",
    "reads_a_read_before_its_completion",
    "posts_freed_memory",
    "frees_a_posted_send",
];

fn host(flags: &[&str]) -> Host {
    let host = Host::alone();
    host.compile("checkers", &[&["-rdynamic", "-libverbs", "-lrdmacm"], flags].concat());
    host
}

fn assert_clean(host: &Host, program: &str) {
    for function in CORRECT {
        assert_eq!(host.urxe(program).arg(function).succeeds().stderr, "", "{function}");
    }
}

/// Asserts that each function fails with a report that contains `words` and the source line that is marked
/// with the function's name.
fn assert_reported(host: &Host, program: &str, functions: &[&str], words: &str) {
    let source = fs::read_to_string(repository().join("tests/tests/clients/checkers.c")).unwrap();
    for function in functions {
        let line = 1 + source.lines().position(|line| line.ends_with(&format!("/* {function} */"))).unwrap();
        let output = host.urxe(program).arg(function).output();
        let names_line = output.stderr.contains(&format!("checkers.c:{line}"));
        assert!(
            !output.status.success() && names_line && output.stderr.contains(words),
            "{function}: {output}"
        );
    }
}

#[test]
fn address_sanitizer_reports_only_misused_buffers() {
    let host = host(&["-fsanitize=address"]);
    assert_clean(&host, "checkers");
    assert_reported(&host, "checkers", &MISUSED_BUFFERS, "AddressSanitizer");
    assert_reported(&host, "checkers", &["frees_a_posted_receive"], "heap-use-after-free");
}

#[test]
fn thread_sanitizer_reports_only_the_programs_races() {
    let host = host(&["-fsanitize=thread"]);
    // GCC 12's runtime cannot cope with all that newer kernels randomise.
    assert_clean(&host, "setarch -R checkers");
    assert_reported(&host, "setarch -R checkers", &["races_by_itself"], "data race");
}

#[test]
fn valgrind_reports_only_misused_buffers() {
    let (host, program) = (host(&[]), "valgrind --quiet --error-exitcode=99 --num-callers=50 checkers");
    assert_clean(&host, program);
    assert_reported(&host, program, &MISUSED_BUFFERS, "Address 0x");
}

#[test]
fn a_stopped_peer_on_this_host_is_waited_for_until_it_dies() {
    let host = host(&[]);
    host.urxe("checkers a_peer_at_a_breakpoint_resumes").succeeds();
    host.urxe("checkers a_peer_at_a_breakpoint_is_killed").succeeds();
}
