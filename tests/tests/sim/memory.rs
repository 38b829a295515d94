//! Memory that panics when the device touches what it must not.

use std::ops::Range;
use std::sync::Arc;

use rxe_core::{Fault, Memory};
use urxe_runtime::os::sync::Mutex;

pub struct Bytes(Mutex<State>);

struct State {
    bytes: Vec<u8>,
    /// The device's writes, in order.
    writes: Vec<Range<usize>>,
    taken_back: bool,
}

impl Bytes {
    pub fn new(bytes: Vec<u8>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { bytes, writes: Vec::new(), taken_back: false })))
    }

    /// Accesses the bytes as the program, without the checks.
    pub fn with<R>(&self, look: impl FnOnce(&mut [u8]) -> R) -> R {
        look(&mut self.0.lock().bytes)
    }

    pub fn written_to(&self) -> usize {
        self.0.lock().writes.last().map_or(0, |write| write.end)
    }

    pub fn writes(&self) -> Vec<Range<usize>> {
        self.0.lock().writes.clone()
    }

    /// Makes every later access by the device panic.
    pub fn take_back(&self) {
        self.0.lock().taken_back = true;
    }

    fn touch<R>(&self, offset: u64, len: usize, writes: bool, touch: impl FnOnce(&mut [u8]) -> R) -> R {
        let (state, start) = (&mut *self.0.lock(), offset as usize);
        assert!(!state.taken_back, "the device touches memory that the program has taken back");
        assert!(start + len <= state.bytes.len(), "the device touches memory outside its region");
        if writes {
            state.writes.push(start..start + len);
        }
        touch(&mut state.bytes[start..][..len])
    }
}

impl Memory for Bytes {
    fn size(&self) -> u64 {
        self.with(|bytes| bytes.len() as u64)
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> Result<(), Fault> {
        self.touch(offset, into.len(), false, |bytes| into.copy_from_slice(bytes));
        Ok(())
    }

    fn write(&self, offset: u64, from: &[u8]) -> Result<(), Fault> {
        self.touch(offset, from.len(), true, |bytes| bytes.copy_from_slice(from));
        Ok(())
    }

    fn update(&self, offset: u64, change: &dyn Fn(u64) -> u64) -> Result<u64, Fault> {
        self.touch(offset, 8, true, |bytes| {
            let old = u64::from_ne_bytes(bytes.try_into().unwrap());
            bytes.copy_from_slice(&change(old).to_ne_bytes());
            Ok(old)
        })
    }
}
