//! The places in the program that entries name, and the list of modules by which a reader resolves them.

use std::path::{Path, PathBuf};

use rxe_core::history::Event;
use urxe_net::ProcessStatic;

use super::{Callers, Module};
use crate::observe::journal::{self, Subject};
use crate::os::stack;
use crate::os::sync::Mutex;

#[derive(Default)]
struct Modules {
    /// Those that have been unloaded stay, unless others have taken their addresses.
    known: Vec<Module>,
    /// The journal, if it is to have each new list.
    directory: Option<PathBuf>,
}

static MODULES: ProcessStatic<Mutex<Modules>> = ProcessStatic::new();

/// Returns the program's calls that have led to `event`, if it is one of a call.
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

/// Returns a number that tells the place of this thread's post, poll or arming from most others.
#[inline]
pub fn site() -> u64 {
    let [first, second, third] = stack::callers(cover);
    first ^ second.rotate_left(7) ^ third.rotate_left(14)
}

/// In a Rust program all three would be urxe's own.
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

/// Makes sure that the list has the module of `address`, which may be unloaded before anyone reads.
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
