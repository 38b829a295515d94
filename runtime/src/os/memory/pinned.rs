//! A region in strict mode, which checks at each access that the registered pages are still mapped.

use std::sync::Arc;

use rxe_core::{Fault, Memory};

use super::UserMemory;
use super::pins::Pin;

pub struct PinnedMemory {
    memory: Arc<UserMemory>,
    base: usize,
    pin: Pin,
}

impl PinnedMemory {
    /// Wraps `memory`, which starts at `base`. `replaced` is the old memory of a region that is being
    /// reregistered.
    pub fn new(memory: Arc<UserMemory>, base: usize, replaced: Option<&Self>) -> Self {
        let pin = Pin::new(base..base + memory.size() as usize, replaced.map(|old| &old.pin));
        Self { memory, base, pin }
    }

    fn checked<T>(
        &self,
        offset: u64,
        len: usize,
        access: impl FnOnce() -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let start = self.base + offset as usize;
        self.pin.check(start..start + len)?;
        access().inspect_err(|Fault| self.pin.report("unmapped"))
    }
}

impl Memory for PinnedMemory {
    fn size(&self) -> u64 {
        self.memory.size()
    }

    fn address(&self) -> Option<u64> {
        self.memory.address()
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> Result<(), Fault> {
        if into.is_empty() {
            Ok(())
        } else {
            self.checked(offset, into.len(), || self.memory.read(offset, into))
        }
    }

    fn write(&self, offset: u64, from: &[u8]) -> Result<(), Fault> {
        if from.is_empty() {
            Ok(())
        } else {
            self.checked(offset, from.len(), || self.memory.write(offset, from))
        }
    }

    fn update(&self, offset: u64, change: &dyn Fn(u64) -> u64) -> Result<u64, Fault> {
        self.checked(offset, 8, || self.memory.update(offset, change))
    }

    fn persist(&self, offset: u64, length: u64) -> Result<(), Fault> {
        self.memory.persist(offset, length)
    }
}
