//! Lists the threads that are blocked in a verb, which the state of the queues does not show.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use urxe_net::ProcessStatic;

use super::{Callers, sites};
use crate::os::sync::Mutex;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wait {
    /// In a destroy, for the program to acknowledge the object's events.
    Acknowledgement,
    /// In `ibv_get_cq_event`.
    CompletionEvent,
    /// A kind of wait that only a later version of urxe knows.
    #[serde(other)]
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Blocked {
    pub thread: i32,
    pub wait: Wait,
    /// Filled in only for a destroy, since a stack walk would slow down every `ibv_get_cq_event`.
    pub callers: Callers,
}

static BLOCKED: ProcessStatic<Mutex<BTreeMap<i32, Blocked>>> = ProcessStatic::new();

impl Blocked {
    /// Lists this thread until [`Self::end`]. This is no drop guard, because the thread may be cancelled.
    pub fn begin(wait: Wait) -> Self {
        let callers = if wait == Wait::Acknowledgement { sites::unwound() } else { Callers::default() };
        let blocked = Self { thread: rustix::thread::gettid().as_raw_pid(), wait, callers };
        BLOCKED.get().lock().insert(blocked.thread, blocked);
        blocked
    }

    pub fn end(self) {
        BLOCKED.get().lock().remove(&self.thread);
    }

    pub(crate) fn all() -> Vec<Self> {
        let listed: Vec<_> = BLOCKED.get().lock().values().copied().collect();
        let is_alive = |blocked: &Self| Path::new(&format!("/proc/self/task/{}", blocked.thread)).exists();
        listed.into_iter().filter(is_alive).collect()
    }
}
