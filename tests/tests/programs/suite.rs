//! rdma-core's own tests, from Debian's package.

use std::time::Duration;

use urxe_tests::{BACK_ENDS, Host};

/// The reasons for which the suite may skip a test: what the device does not claim, or the host lacks.
const NOT_CLAIMED: [&str; 8] = [
    "dmabuf",
    "huge pages",
    "QP type 8",
    "Raw Packet",
    // Raw packet QPs again, for which the suite first asks for root.
    "by root on Ethernet link layer",
    "Importing a device",
    "object imports",
    "test_tag_matching",
];

#[test]
fn rdma_cores_suite_passes() {
    let host = Host::alone();
    host.install("scripts/rdma-core-tests");
    for io in BACK_ENDS {
        let run = host
            .urxe("rdma-core-tests --address 127.0.0.1")
            .env("URXE_IO", io)
            .limit(Duration::from_secs(400));
        let report = run.succeeds().stdout;
        let outcomes = |outcome| report.lines().filter(move |line| line.starts_with(outcome));
        assert!(outcomes("pass ").count() >= 130, "{report}");
        for skip in outcomes("skip ") {
            assert!(NOT_CLAIMED.iter().any(|reason| skip.contains(reason)), "{skip}");
        }
    }
}
