//! The C clients are clean under valgrind, which cannot see into io_uring.

use std::fs;

use urxe_tests::{Host, repository};

const UNSUITED: [&str; 3] = [
    // These would measure valgrind.
    "an_idle_device_takes_no_processor_and_little_memory",
    "posting_and_polling_do_not_allocate",
    // A forked child loses whatever the parent's other threads held.
    "a_child_of_a_busy_parent_queries_cleans_up_and_opens_afresh",
];

/// The tests of a file in `tests/clients`: its exported functions without arguments.
pub fn rules(client: &str) -> Vec<String> {
    let source = fs::read_to_string(repository().join(format!("tests/tests/clients/{client}.c"))).unwrap();
    let names = source.lines().filter_map(|line| line.strip_prefix("void ")?.strip_suffix("(void)"));
    let rules: Vec<_> = names.map(String::from).collect();
    assert!(!rules.is_empty(), "{client}.c has no tests");
    rules
}

fn is_clean(client: &str) {
    let host = Host::alone();
    host.compile(client, &["-rdynamic", "-libverbs"]);
    let valgrind = "valgrind --quiet --error-exitcode=99 --leak-check=full --show-leak-kinds=definite \
                    --errors-for-leak-kinds=definite --fair-sched=yes --read-inline-info=no";
    for rule in rules(client).iter().filter(|rule| !UNSUITED.contains(&rule.as_str())) {
        host.urxe(valgrind).args([client, rule]).env("URXE_IO", "sockets").succeeds();
    }
}

macro_rules! clients {
    ($($client:ident)*) => {$(
        #[test]
        fn $client() {
            is_clean(stringify!($client));
        }
    )*};
}

clients!(events memory objects posting processes);
