//! A test starts this program again in a network namespace, where it has the port and the process to itself.

use std::time::Duration;
use std::{env, thread};

use urxe_tests::{BACK_ENDS, Host, Program};

const INSIDE: &str = "DEVICE_TEST_INSIDE";

/// Returns true in a process that [`itself`] started.
pub fn is_inside() -> bool {
    env::var_os(INSIDE).is_some()
}

/// Returns a command that runs the current test again on `host`.
pub fn itself(host: &Host, io: &str) -> Program {
    let (program, thread) = (env::current_exe().unwrap(), thread::current());
    let test = thread.name().expect("a test's thread has its name");
    let arguments = ["--exact", test, "--nocapture", "--include-ignored", "--quiet"];
    let program = host.admin("setpriv --pdeathsig KILL").arg(program).args(arguments);
    program.env(INSIDE, "1").env("URXE_IO", io).limit(Duration::from_secs(900))
}

/// Runs `test` in a process and a namespace of its own, once for each back end.
pub fn isolated(test: impl FnOnce()) {
    if is_inside() {
        return test();
    }
    let host = Host::alone();
    for io in BACK_ENDS {
        let output = itself(&host, io).succeeds();
        assert!(output.stdout.contains(" 1 passed"), "{output}");
        eprint!("{}", output.stderr);
    }
}
