//! Runs the whole benchmark in QEMU guests, which have the kernel rxe that this machine lacks.

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;
use std::{env, fs, io, thread};

use anyhow::{Context, Result, ensure};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::procfs::read;
use super::report::Report;
use super::rounds::Plan;
use super::sys;

/// Both devices get the same interface, and so the same path MTU.
const NETDEV: &str = "eth0";
const MTU: u32 = 9000;
const SERVER: &str = "192.0.2.2";

/// What every guest of a run is given.
pub struct Guests<'a> {
    pub kernel: Option<&'a Path>,
    pub baseline: Option<&'a Path>,
    pub port: u16,
}

/// A running guest, and the directory that it shares with this machine.
struct Guest {
    script: Child,
    directory: TempDir,
}

impl Guests<'_> {
    /// Both ends in one guest, where kernel rxe hands packets to itself without the network stack.
    pub fn one(&self, plan: &Plan) -> Result<Report> {
        eprintln!("Booting one guest");
        let job = set_up(1) + &self.client_line(plan, "");
        let mut guest = self.boot(&format!("ip link add {NETDEV} type dummy\n{job}"), |_| Ok(()))?;
        guest.script.wait()?;
        guest.report()
    }

    /// Each end in a guest of its own, so that both devices go through the network stack and a virtio link.
    pub fn two(&self, plan: &Plan) -> Result<Report> {
        eprintln!("Booting two guests");
        let (near_end, far_end) = UnixStream::pair()?;
        let serve = self.bench_line(" --server 2>server.log");
        let mut far = self.boot_on_link(&(set_up(2) + &serve), far_end.into(), 2)?;
        let wait = format!("until (: </dev/tcp/{SERVER}/{}) 2>/dev/null; do sleep 1; done\n", self.port);
        let job = set_up(1) + &wait + &self.client_line(plan, &format!(" --peer {SERVER}"));
        let mut near = self.boot_on_link(&job, near_end.into(), 1)?;
        while near.script.try_wait()?.is_none() {
            ensure!(
                far.script.try_wait()?.is_none(),
                "the server's guest stopped: {}",
                far.read("server.log")
            );
            thread::sleep(Duration::from_millis(200));
        }
        near.report()
    }

    fn client_line(&self, Plan { rows, subjects, rounds, seconds }: &Plan, peer: &str) -> String {
        let rows = rows.iter().map(|row| format!(" {row}"));
        let choice: String = rows.chain(subjects.iter().map(|subject| format!(" --on {subject}"))).collect();
        self.bench_line(&format!("{peer}{choice} --rounds {rounds} --seconds {seconds} --json report.json"))
    }

    fn bench_line(&self, arguments: &str) -> String {
        let baseline = if self.baseline.is_some() { " --baseline /tmp/urxe-baseline" } else { "" };
        format!("/tmp/urxe bench --netdev {NETDEV} --port {}{baseline}{arguments} >/dev/null\n", self.port)
    }

    /// The guests share this machine's cores between them.
    fn boot_on_link(&self, job: &str, end: OwnedFd, host: u8) -> Result<Guest> {
        self.boot(job, |script| {
            fcntl_setfd(&end, FdFlags::empty())?;
            script.env("GUEST_CPUS", (thread::available_parallelism()?.get() / 2).clamp(1, 2).to_string());
            script.args(["-netdev", &format!("socket,id=link,fd={}", end.as_raw_fd())]);
            script.args([
                "-device",
                &format!("virtio-net-pci,netdev=link,mac=02:00:00:00:00:0{host},romfile="),
            ]);
            Ok(())
        })
    }

    fn boot(&self, job: &str, equip: impl FnOnce(&mut Command) -> io::Result<()>) -> Result<Guest> {
        let directory = tempfile::tempdir()?;
        fs::write(directory.path().join("job"), job)?;
        fs::copy(env::current_exe()?, directory.path().join("urxe"))?;
        if let Some(baseline) = self.baseline {
            fs::copy(baseline, directory.path().join("urxe-baseline"))?;
        }
        let mut script = Command::new("bash");
        script.args(["-c", include_str!("guest.sh"), "guest"]).arg(directory.path()).stdout(io::stderr());
        script.envs(self.kernel.map(|kernel| ("GUEST_KERNEL", kernel)));
        equip(&mut script)?;
        sys::end_with_us(&mut script);
        Ok(Guest { script: script.spawn().context("cannot run bash")?, directory })
    }
}

fn set_up(host: u8) -> String {
    format!(
        "set -e
        echo \"$GUEST\" >guest
        ip link set {NETDEV} mtu {MTU} up
        ip address add 192.0.2.{host}/24 dev {NETDEV}
        rdma link add rxe0 type rxe netdev {NETDEV}
        cp urxe* /tmp\n"
    )
}

impl Guest {
    fn read(&self, file: &str) -> String {
        read(self.directory.path().join(file))
    }

    /// A run in which some cases failed has a report as well.
    fn report(&self) -> Result<Report> {
        let report =
            serde_json::from_str(&self.read("report.json")).ok().context("the guest gave no report")?;
        Ok(Report { guest: Some(self.read("guest")), ..report })
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        // This signal lets the script remove its files. QEMU ends with it.
        if matches!(self.script.try_wait(), Ok(None)) {
            let _ = kill_process(Pid::from_child(&self.script), Signal::TERM);
            let _ = self.script.wait();
        }
    }
}
