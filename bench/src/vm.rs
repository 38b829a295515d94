//! Runs the whole benchmark in QEMU guests, so that kernel rxe can be measured without root or its module.

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;
use std::{env, fs, io, thread};

use anyhow::{Context, Result, ensure};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::link::Link;
use super::link::relay::Relay;
use super::os;
use super::procfs::read;
use super::report::Report;
use super::rounds::Plan;

/// Both devices get the same interface, and so the same path MTU.
const NETDEV: &str = "eth0";
const MTU: u32 = 9000;
const SERVER: &str = "192.0.2.2";
const REPORT: &str = "report.json";

/// The settings shared by all guests of a run.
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

struct Pair {
    near: Guest,
    far: Guest,
}

impl Guests<'_> {
    /// Runs both ends in one guest, where kernel rxe hands packets to itself without the network stack.
    pub fn one(&self, plan: &Plan) -> Result<Report> {
        eprintln!("Booting one guest");
        let job = set_up(1, MTU) + &self.client_line(plan, "");
        let mut guest = self.boot(&format!("ip link add {NETDEV} type dummy\n{job}"), |_| Ok(()))?;
        guest.script.wait()?;
        guest.report()
    }

    /// Runs each end in its own guest, so that both devices go through the network stack and a virtio link.
    pub fn two(&self, plan: &Plan) -> Result<Report> {
        eprintln!("Booting two guests");
        let (near_end, far_end) = UnixStream::pair()?;
        let job = self.client_line(plan, &format!(" --peer {SERVER}"));
        let mut pair = self.boot_pair([near_end.into(), far_end.into()], MTU, "", &job)?;
        pair.wait_until(|_| false)?;
        pair.near.report()
    }

    /// Boots two guests once, and runs the plan between them on each emulated link in turn.
    pub fn on_links(
        &self,
        plan: &Plan,
        links: &[Link],
        mut keep: impl FnMut(Report) -> Result<()>,
    ) -> Result<()> {
        let Some(first) = links.first() else { return Ok(()) };
        ensure!(
            links.iter().all(|link| (link.mtu, link.buffer_bytes) == (first.mtu, first.buffer_bytes)),
            "with --vm, all links must have the same mtu and buffers: run the others separately"
        );
        eprintln!("Booting two guests");
        let ((near_end, near_relay), (far_end, far_relay)) = (UnixDatagram::pair()?, UnixDatagram::pair()?);
        let relay = Relay::start(first, [near_relay.into(), far_relay.into()], 0, self.port)?;
        // The kernel doubles the size that it is asked for.
        let limit = |bytes| format!("echo {} | tee /proc/sys/net/core/[rw]mem_max >/dev/null\n", bytes / 2);
        // The guest asks for the next link by creating the file `ready`, and starts when the host removes it.
        let run = self.client_line(plan, &format!(" --peer {SERVER} --guests-link \"$(<link)\""));
        let job =
            format!("set +e; while touch ready; do while [[ -e ready ]]; do sleep 0.1; done\n{run}done\n");
        let settings = first.buffer_bytes.map(limit).unwrap_or_default();
        let mut pair = self.boot_pair([near_end.into(), far_end.into()], first.mtu, &settings, &job)?;

        let has_asked = |near: &Guest| near.file("ready").exists();
        ensure!(pair.wait_until(has_asked)?, "the client's guest stopped");
        for link in links {
            // QEMU's sockets carry single frames.
            let link = Link { offload: false, ..link.clone() };
            eprintln!("Link {link}");
            relay.change(&link);
            fs::write(pair.near.file(REPORT), "")?;
            fs::write(pair.near.file("link"), serde_json::to_string(&link)?)?;
            fs::remove_file(pair.near.file("ready"))?;
            pair.wait_until(has_asked)?;
            let mut report = pair.near.report()?;
            report.notes.extend(relay.lateness());
            keep(report)?;
        }
        Ok(())
    }

    /// Boots two guests, which both run `settings`. The near one runs `job` once the far one's server
    /// listens.
    fn boot_pair(
        &self,
        [near_end, far_end]: [OwnedFd; 2],
        mtu: u32,
        settings: &str,
        job: &str,
    ) -> Result<Pair> {
        let serve = self.bench_line(" --server 2>server.log");
        let far = self.boot_on_link(&(set_up(2, mtu) + settings + &serve), far_end, 2)?;
        let wait = format!("until (: </dev/tcp/{SERVER}/{}) 2>/dev/null; do sleep 1; done\n", self.port);
        Ok(Pair { near: self.boot_on_link(&(set_up(1, mtu) + settings + &wait + job), near_end, 1)?, far })
    }

    fn client_line(&self, Plan { rows, subjects, rounds, seconds }: &Plan, peer: &str) -> String {
        let rows = rows.iter().map(|row| format!(" {row}"));
        let choice: String = rows.chain(subjects.iter().map(|subject| format!(" --on {subject}"))).collect();
        self.bench_line(&format!("{peer}{choice} --rounds {rounds} --seconds {seconds} --json {REPORT}"))
    }

    fn bench_line(&self, arguments: &str) -> String {
        let baseline = if self.baseline.is_some() { " --baseline /tmp/urxe-baseline" } else { "" };
        format!("/tmp/urxe bench --netdev {NETDEV} --port {}{baseline}{arguments} >/dev/null\n", self.port)
    }

    /// Boots one of two linked guests, with half of this machine's cores and at most two.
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
        os::end_with_us(&mut script);
        Ok(Guest { script: script.spawn().context("cannot run bash")?, directory })
    }
}

fn set_up(host: u8, mtu: u32) -> String {
    format!(
        "set -e
        echo \"$GUEST\" >guest
        ip link set {NETDEV} mtu {mtu} up
        ip address add 192.0.2.{host}/24 dev {NETDEV}
        rdma link add rxe0 type rxe netdev {NETDEV}
        cp urxe* /tmp\n"
    )
}

impl Pair {
    /// Returns false if the near guest ends first, and fails if the far one does.
    fn wait_until(&mut self, is_done: impl Fn(&Guest) -> bool) -> Result<bool> {
        while !is_done(&self.near) {
            if self.near.script.try_wait()?.is_some() {
                return Ok(false);
            }
            ensure!(
                self.far.script.try_wait()?.is_none(),
                "the server's guest stopped: {}",
                self.far.read("server.log")
            );
            thread::sleep(Duration::from_millis(200));
        }
        Ok(true)
    }
}

impl Guest {
    fn file(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        read(self.file(name))
    }

    /// Reads the guest's report. The exit status is ignored, since a run with failed cases has a report too.
    fn report(&self) -> Result<Report> {
        let report = serde_json::from_str(&self.read(REPORT)).ok().context("the guest gave no report")?;
        Ok(Report { guest: Some(self.read("guest")), ..report })
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        // SIGTERM lets the script remove its temporary files. QEMU is killed when the script exits.
        if matches!(self.script.try_wait(), Ok(None)) {
            let _ = kill_process(Pid::from_child(&self.script), Signal::TERM);
            let _ = self.script.wait();
        }
    }
}
