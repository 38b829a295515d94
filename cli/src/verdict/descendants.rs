//! The program's processes, including those whose parents have gone.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::process::{self, Pid, Signal};

/// How long processes get to end after each signal.
const GRACE: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub struct Descendants {
    /// Children that this process had before, such as a shell's for `2> >(tee log)`.
    inherited: HashSet<Pid>,
}

/// Returns the living children of each process.
fn children() -> HashMap<Pid, Vec<Pid>> {
    let pid = |text: &str| Pid::from_raw(text.parse().ok()?);
    let with_parent = |entry: fs::DirEntry| {
        let child = pid(entry.file_name().to_str()?)?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
        // A process whose main thread has ended shows as a zombie too, but has more threads.
        let (state, parent, threads) = (*fields.first()?, pid(fields.get(1)?)?, *fields.get(17)?);
        (state != "Z" || threads != "1").then_some((parent, child))
    };
    let mut children = HashMap::<_, Vec<_>>::new();
    // The ids in another PID namespace's /proc would name the wrong processes.
    if fs::read_link("/proc/self").is_ok_and(|link| link.to_str().and_then(pid) == Some(process::getpid())) {
        for (parent, child) in fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(with_parent) {
            children.entry(parent).or_default().push(child);
        }
    }
    children
}

impl Descendants {
    /// Starts to track descendants, and makes this process adopt those that are orphaned.
    pub fn from_now() -> io::Result<Self> {
        process::set_child_subreaper(Some(process::getpid()))?;
        Ok(Self { inherited: children().remove(&process::getpid()).into_iter().flatten().collect() })
    }

    pub fn list(&self) -> Vec<Pid> {
        let (mut children, mut found, mut visited) = (children(), vec![process::getpid()], 0);
        while let Some(parent) = found.get(visited) {
            found.extend(
                children.remove(parent).into_iter().flatten().filter(|pid| !self.inherited.contains(pid)),
            );
            visited += 1;
        }
        found.split_off(1)
    }

    /// Sends SIGTERM to all descendants, and SIGKILL to those that remain. `program` must not have been reaped.
    pub fn end(&self, program: Pid) {
        // A signal fails only for a process that has gone, or that has become another user's.
        let signal =
            |pids: &[Pid], signal| pids.iter().for_each(|&pid| _ = process::kill_process(pid, signal));
        let all = self.list();
        signal(&all, Signal::TERM);
        signal(&all, Signal::CONT);
        self.wait_until_none(|_| ());
        signal(&[program], Signal::KILL);
        self.wait_until_none(|left| signal(left, Signal::KILL));
    }

    fn wait_until_none(&self, each_time: impl Fn(&[Pid])) {
        let start = Instant::now();
        while let left = self.list()
            && !left.is_empty()
            && start.elapsed() < GRACE
        {
            each_time(&left);
            thread::sleep(POLL_INTERVAL);
        }
    }
}
