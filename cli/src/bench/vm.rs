//! Runs the whole benchmark inside a QEMU guest, which has the kernel rxe that this machine lacks.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use super::procfs::read;
use super::report::Report;
use super::rounds::Plan;
use super::sys;

/// Both devices get the same interface, and so the same path MTU.
const SET_UP: &str = r#"set -e
echo "$GUEST" >guest
ip link add bench0 mtu 9000 type dummy
ip link set bench0 up
ip address add 192.0.2.1/24 dev bench0
rdma link add rxe0 type rxe netdev bench0
cp urxe /tmp
"#;

pub fn run(plan: &Plan, kernel: Option<&Path>) -> Result<Report> {
    let directory = tempfile::tempdir()?;
    let file = |name| directory.path().join(name);
    fs::copy(env::current_exe()?, file("urxe"))?;
    fs::write(file("job"), format!("{SET_UP}{}", command_line(plan)))?;

    let mut guest = Command::new("bash");
    guest.args(["-c", include_str!("guest.sh"), "guest"]).arg(directory.path()).stdout(std::io::stderr());
    guest.envs(kernel.map(|kernel| ("GUEST_KERNEL", kernel)));
    sys::end_with_us(&mut guest);
    eprintln!("Booting the guest");
    // A run in which some cases failed has a report as well.
    guest.status().context("cannot run bash")?;
    let report = serde_json::from_str(&read(file("report.json"))).ok().context("the guest gave no report")?;
    Ok(Report { guest: Some(read(file("guest"))), ..report })
}

fn command_line(Plan { rows, subjects, rounds, seconds }: &Plan) -> String {
    let rows = rows.iter().map(|row| format!(" {row}"));
    let arguments: String = rows.chain(subjects.iter().map(|subject| format!(" --on {subject}"))).collect();
    format!(
        "/tmp/urxe bench{arguments} --rounds {rounds} --seconds {seconds} --netdev bench0 --json report.json >/dev/null\n"
    )
}
