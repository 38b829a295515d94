//! The same executable with the programs, headers and libraries of another rdma-core.

use std::env;

use urxe_tests::Host;

use crate::exports::{LEFT_TO_THE_SYSTEM, public_functions};
use crate::tools::converse;
use crate::valgrind::rules;

fn prefix() -> String {
    env::var("URXE_TEST_RDMA_CORE").expect("URXE_TEST_RDMA_CORE is the prefix of an rdma-core")
}

fn assert_loads_its_library(host: &Host, program: &str) {
    let libraries = host.urxe("ldd").arg(program).succeeds().stdout;
    assert!(libraries.contains(&format!("libibverbs.so.1 => {}", prefix())), "{libraries}");
}

#[test]
#[ignore = "scripts/check-rdma-core runs it"]
fn its_utilities_run() {
    let (host, bin) = (Host::alone(), prefix() + "/bin");
    assert_loads_its_library(&host, &format!("{bin}/ibv_devinfo"));
    let info = host.urxe(&format!("{bin}/ibv_devinfo -v")).succeeds().stdout;
    assert!(info.contains("::ffff:127.0.0.1, RoCE v2"), "{info}");
    for kind in ["rc", "uc", "ud", "srq"] {
        converse(&host, &host, "auto", &format!("{bin}/ibv_{kind}_pingpong -g 1 -n 37 -c"));
    }

    let rping = format!("{bin}/rping -a 127.0.0.1 -V -v -C 37");
    let mut server = host.urxe(&rping).arg("-s").env("URXE_LOG", "urxe::cm=info").spawn();
    server.wait_for("listening on");
    assert_eq!(host.urxe(&rping).arg("-c").succeeds().stdout.matches("rdma-ping-").count(), 37);
    server.succeeds();
}

#[test]
#[ignore = "scripts/check-rdma-core runs it"]
fn the_clients_pass_on_its_headers() {
    let (host, prefix) = (Host::alone(), prefix());
    let flags =
        format!("-rdynamic -isystem {prefix}/include -L{prefix}/lib -Wl,-rpath,{prefix}/lib -libverbs");
    for client in ["events", "loading", "memory", "newer", "objects", "posting", "processes"] {
        host.compile(client, &[&["-Wl,--no-as-needed"], &flags.split(' ').collect::<Vec<_>>()[..]].concat());
        assert_loads_its_library(&host, &format!("./{client}"));
        for rule in rules(client).iter().filter(|rule| !rule.starts_with("other_libraries")) {
            host.urxe(client).arg(rule).succeeds();
        }
    }
}

#[test]
#[ignore = "scripts/check-rdma-core runs it"]
fn each_of_its_functions_that_takes_an_object_is_ours() {
    let ours = public_functions(&Host::alone().library());
    let left = |library| &public_functions(&format!("{}/lib/{library}", prefix())) - &ours;
    assert_eq!(Vec::from_iter(left("libibverbs.so.1")), LEFT_TO_THE_SYSTEM);
    // The others are rsockets, which are built on these.
    let left = left("librdmacm.so.1").into_iter().filter(|name| name.starts_with("rdma_"));
    assert_eq!(Vec::from_iter(left), [""; 0]);
}
