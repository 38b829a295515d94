//! Captures the program's call sites for history entries, and lists the modules needed to resolve them.

use std::path::{Path, PathBuf};

use rxe_core::history::Event;
use urxe_net::ProcessStatic;

use super::{Callers, Module};
use crate::observe::journal::{self, Subject};
use crate::os::stack;
use crate::os::sync::Mutex;

#[derive(Default)]
struct Modules {
    /// An unloaded module stays listed until another takes its addresses.
    known: Vec<Module>,
    /// The journal's directory, if newly loaded modules are to be written there.
    directory: Option<PathBuf>,
}

static MODULES: ProcessStatic<Mutex<Modules>> = ProcessStatic::new();

/// Returns the program's call stack, if `event` records a call to a verb.
#[inline(always)]
pub(super) fn of(event: &[u64; Event::WORDS]) -> Callers {
    if Event::is_frequent_call(event) {
        stack::callers(cover)
    } else if Event::is_rare_call(event) {
        unwound()
    } else {
        Callers::default()
    }
}

/// Returns a hash of the call stack of this thread's current post, poll or arm call.
#[inline]
pub fn site() -> u64 {
    let [first, second, third] = stack::callers(cover);
    first ^ second.rotate_left(7) ^ third.rotate_left(14)
}

/// Unwinds the stack to find the callers. Returns none in a Rust program, where all would be urxe's own.
#[cold]
pub(super) fn unwound() -> Callers {
    let mut callers = Callers::default();
    if stack::is_in_library() {
        let count = stack::unwind(&mut callers);
        callers[..count].iter().copied().for_each(cover);
    }
    callers
}

pub(super) fn keep_modules_in(directory: &Path) {
    let mut modules = MODULES.get().lock();
    *modules = Modules { known: Vec::new(), directory: Some(directory.into()) };
    modules.update();
}

pub(super) fn modules() -> Vec<Module> {
    let mut modules = MODULES.get().lock();
    modules.update();
    modules.known.clone()
}

/// Adds the module that contains `address` to the list now, since it may be unloaded before anyone reads.
fn cover(address: u64) {
    let mut modules = MODULES.get().lock();
    if Module::find(&modules.known, address).is_none() {
        modules.update();
    }
}

impl Modules {
    fn update(&mut self) {
        let mut loaded = Module::loaded();
        loaded.retain(|module| !self.known.contains(module));
        if loaded.is_empty() {
            return;
        }
        let is_apart =
            |old: &Module, new: &Module| old.code.end <= new.code.start || new.code.end <= old.code.start;
        self.known.retain(|old| loaded.iter().all(|new| is_apart(old, new)));
        self.known.extend_from_slice(&loaded);
        if let Some(directory) = &self.directory {
            journal::create(directory, Subject::Modules(loaded), 0);
        }
    }
}
