//! The order in which the lanes of a process get to use one direction of a path.

use std::collections::VecDeque;

use super::{PathId, Size};

#[derive(Default)]
pub(super) struct WaitQueue {
    /// The paths that wait for room in the window, each with the size of a GSO send of its packets.
    waiting: VecDeque<(PathId, Size)>,
    /// Room that is reserved for paths whose lanes have yet to run, or which are waiting for the pacer.
    reserved: Vec<(PathId, Size)>,
}

impl WaitQueue {
    #[inline]
    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    #[inline]
    pub fn has_reservation(&self, path: PathId) -> bool {
        self.reserved.iter().any(|&(owner, _)| owner == path)
    }

    /// Returns the room that is reserved ahead of `path`, or all reserved room if it has no reservation.
    #[inline]
    pub fn reserved_before(&self, path: Option<PathId>) -> Size {
        let before = self.reserved.iter().take_while(|&&(owner, _)| Some(owner) != path);
        before.fold(Size::ZERO, |total, &(_, room)| total + room)
    }

    pub fn wait(&mut self, path: PathId, gso_send: Size) {
        if self.waiting.iter().all(|&(other, _)| other != path) {
            self.waiting.push_back((path, gso_send));
        }
    }

    pub fn pop_waiting(&mut self) -> Option<(PathId, Size)> {
        self.waiting.pop_front()
    }

    pub fn reserve(&mut self, path: PathId, room: Size) {
        if !self.has_reservation(path) {
            self.reserved.push((path, room));
        }
    }

    /// Takes `size` out of `path`'s reservation, if it has one.
    #[inline]
    pub fn draw(&mut self, path: PathId, size: Size) {
        let Some(place) = self.reserved.iter().position(|&(owner, _)| owner == path) else { return };
        if size.is_below(self.reserved[place].1) {
            self.reserved[place].1 -= size;
        } else {
            self.reserved.remove(place);
        }
    }

    pub fn leave(&mut self, path: PathId) {
        self.waiting.retain(|&(other, _)| other != path);
        self.reserved.retain(|&(other, _)| other != path);
    }
}
