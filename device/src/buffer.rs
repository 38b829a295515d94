//! Memory that is safe to register, because it lives as long as any region of it.

#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::ops::Range;
use std::sync::Arc;

use rxe_core::{Fault, Memory, ensure};
use urxe_net::ProcessLocal;
use urxe_runtime::os::sync::Mutex;

use crate::{Error, Result};
use urxe_runtime::os::memory::UserMemory;

struct Allocation {
    base: usize,
    layout: Layout,
    /// Held for each copy. Without it, two threads of a safe program would have a data race.
    copying: ProcessLocal<Mutex<()>>,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `Buffer::new` allocated it so, and no buffer is left to use it.
        unsafe { alloc::dealloc(std::ptr::with_exposed_provenance_mut(self.base), self.layout) };
    }
}

/// Bytes that the device may change at any time, and that are therefore read and written by copy.
/// Clones and slices share them.
#[derive(Clone)]
pub struct Buffer {
    allocation: Arc<Allocation>,
    range: Range<usize>,
}

impl Buffer {
    /// Allocates `len` zeroed bytes, aligned for atomics.
    pub fn new(len: usize) -> Result<Self> {
        let too_much = || Error::new(libc::ENOMEM, format!("there is no memory for a buffer of {len} bytes"));
        let layout = Layout::from_size_align(len.max(1), align_of::<u128>()).map_err(|_| too_much())?;
        // SAFETY: the layout is not empty.
        let base = unsafe { alloc::alloc_zeroed(layout) }.expose_provenance();
        if base == 0 {
            return Err(too_much());
        }
        Ok(Self {
            allocation: Arc::new(Allocation { base, layout, copying: ProcessLocal::default() }),
            range: base..base + len,
        })
    }

    /// Returns the length in bytes.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Returns true if the length is zero.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// Returns the address of the first byte.
    pub fn addr(&self) -> u64 {
        self.range.start as u64
    }

    /// Returns a view of `len` bytes from `offset` on, which shares this buffer's memory.
    pub fn slice(&self, offset: usize, len: usize) -> Result<Self> {
        ensure!(
            offset.checked_add(len).is_some_and(|end| end <= self.len()),
            EINVAL,
            "{}",
            self.overrun(offset, len)
        );
        let start = self.range.start + offset;
        Ok(Self { allocation: self.allocation.clone(), range: start..start + len })
    }

    /// Copies the bytes from `offset` on into `into`.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        ensure!(
            self.with(|memory| memory.read(offset as u64, into)).is_ok(),
            EINVAL,
            "{}",
            self.overrun(offset, into.len())
        );
        Ok(())
    }

    /// Copies `from` into the buffer at `offset`.
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        ensure!(
            self.with(|memory| memory.write(offset as u64, from)).is_ok(),
            EINVAL,
            "{}",
            self.overrun(offset, from.len())
        );
        Ok(())
    }

    fn overrun(&self, offset: usize, len: usize) -> String {
        format!("{len} bytes at offset {offset} are not within the buffer's {}", self.len())
    }

    pub(crate) fn share(&self) -> Arc<dyn Memory> {
        Arc::new(BufferMemory(self.clone()))
    }

    fn with<R>(&self, touch: impl FnOnce(UserMemory) -> R) -> R {
        let _alone = self.allocation.copying.get().map(Mutex::lock);
        // SAFETY: these are plain bytes, and the result is used only while `self` keeps them allocated.
        touch(unsafe { UserMemory::new(self.range.start, self.len(), false, None) })
    }
}

struct BufferMemory(Buffer);

impl Memory for BufferMemory {
    fn size(&self) -> u64 {
        self.0.len() as u64
    }

    fn address(&self) -> Option<u64> {
        Some(self.0.addr())
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> Result<(), Fault> {
        self.0.with(|memory| memory.read(offset, into))
    }

    fn write(&self, offset: u64, from: &[u8]) -> Result<(), Fault> {
        self.0.with(|memory| memory.write(offset, from))
    }

    fn update(&self, offset: u64, change: &dyn Fn(u64) -> u64) -> Result<u64, Fault> {
        self.0.with(|memory| memory.update(offset, change))
    }
}
