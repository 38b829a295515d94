//! Ends the process once the program's last thread has ended, since urxe's threads would keep it alive for ever.
//!
//! That can only happen after the main thread has called `pthread_exit` or been cancelled. From then
//! on, and while a device is open, a thread compares the process's threads with ours.
#![allow(unsafe_code)]

use std::time::Duration;
use std::{fs, mem, ptr, thread};

use urxe_net::ProcessStatic;

use super::REGISTRY;
use crate::os::sync::Mutex;
use crate::os::{own_threads, spawn};

const INTERVAL: Duration = Duration::from_millis(50);

static STATE: ProcessStatic<Mutex<State>> = ProcessStatic::new();

#[derive(Default)]
struct State {
    main_thread_has_ended: bool,
    is_watched: bool,
}

/// To be called on the main thread, if it ends before the process does.
pub fn main_thread_ends() {
    STATE.get().lock().main_thread_has_ended = true;
    watch_if_needed();
}

pub(super) fn watch_if_needed() {
    let mut state = STATE.get().lock();
    if state.main_thread_has_ended && !state.is_watched && has_devices() {
        state.is_watched = spawn("urxe-watch", watch).is_ok();
    }
}

fn has_devices() -> bool {
    !REGISTRY.get().devices.lock().is_empty()
}

fn watch() {
    let mut was_alone = false;
    loop {
        thread::sleep(INTERVAL);
        // The counts are not read at one instant, so two checks in a row must agree.
        let is_alone = are_all_threads_ours().unwrap_or(false);
        if mem::replace(&mut was_alone, is_alone) && is_alone {
            exit();
        }
        let mut state = STATE.get().lock();
        state.is_watched = has_devices();
        if !state.is_watched {
            return;
        }
    }
}

fn are_all_threads_ours() -> Option<bool> {
    let status = fs::read("/proc/self/status").ok()?;
    let status = String::from_utf8_lossy(&status);
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    let threads: usize = field("Threads:")?.parse().ok()?;
    // The kernel lists the main thread as a zombie until the process ends.
    Some(field("State:")?.starts_with('Z') && threads == 1 + own_threads() + io_uring_workers()?)
}

fn io_uring_workers() -> Option<usize> {
    let tasks = fs::read_dir("/proc/self/task").ok()?.flatten();
    let names = tasks.flat_map(|task| fs::read(task.path().join("comm")));
    Some(names.filter(|name| name.starts_with(b"iou-")).count())
}

/// Exits as the C library does after the last thread. Signals are unblocked first, so that the program's exit handlers
/// can be interrupted.
fn exit() -> ! {
    // SAFETY: the set is filled before it is read, and no thread of the program is left to race with.
    unsafe {
        let mut none = mem::zeroed();
        libc::sigemptyset(&mut none);
        libc::pthread_sigmask(libc::SIG_SETMASK, &none, ptr::null_mut());
        libc::exit(0)
    }
}
