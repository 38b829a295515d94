//! Assigns each completion to the connection handle that posted its request.

use std::collections::{BTreeMap, VecDeque};

use super::Completion;

/// Identifies one clone of a connection. Later clones have higher numbers.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Handle(u64);

#[derive(Default)]
struct Requests {
    outstanding: usize,
    /// Outstanding requests that were polled from the CQ while looking for another completion.
    completed: VecDeque<Completion>,
}

#[derive(Default)]
pub(super) struct Handles {
    alive: BTreeMap<Handle, Requests>,
    newest: Handle,
    /// The number of completions that all handles hold together.
    completed: usize,
}

impl Handles {
    pub fn add(&mut self) -> Handle {
        self.newest.0 += 1;
        self.alive.insert(self.newest, Requests::default());
        self.newest
    }

    /// Removes a handle, whose requests pass to the oldest one. Returns true if any of them had completed.
    pub fn remove(&mut self, handle: Handle) -> bool {
        let (Some(left), Some(oldest)) = (self.alive.remove(&handle), self.alive.values_mut().next()) else {
            return false;
        };
        let has_completed = !left.completed.is_empty();
        oldest.outstanding += left.outstanding;
        oldest.completed.extend(left.completed);
        has_completed
    }

    /// Returns the handle that now owns the requests posted through `poster`.
    pub fn owner(&self, poster: Handle) -> Handle {
        if self.alive.contains_key(&poster) { poster } else { *self.alive.keys().next().unwrap_or(&poster) }
    }

    pub fn outstanding(&self, handle: Handle) -> usize {
        self.alive.get(&handle).map_or(0, |requests| requests.outstanding)
    }

    pub fn completed(&self) -> usize {
        self.completed
    }

    pub fn note_post(&mut self, handle: Handle) {
        self.alive.entry(handle).or_default().outstanding += 1;
    }

    pub fn deliver(&mut self, owner: Handle, completion: Completion) {
        self.alive.entry(owner).or_default().completed.push_back(completion);
        self.completed += 1;
    }

    /// Takes the completion of request `id`, or the oldest one if `id` is `None`.
    pub fn take(&mut self, handle: Handle, id: Option<u64>) -> Option<Completion> {
        let Requests { outstanding, completed } = self.alive.get_mut(&handle)?;
        let place = completed.iter().position(|completion| id.is_none_or(|id| id == completion.id))?;
        *outstanding -= 1;
        self.completed -= 1;
        completed.remove(place)
    }
}
