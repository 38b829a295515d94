//! The real copies, beside a thread that plays the program.

#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::{Duration, Instant};

use rxe_core::Memory;

use super::UserMemory;

const WORDS: usize = 520;
/// Offsets and lengths: single words, and words at the start, middle and end of longer copies.
const SPANS: [(usize, usize); 9] =
    [(0, 8), (4, 4), (6, 2), (2, 6), (3, 21), (1, 70), (8, 256), (5, 1027), (0, 4096)];

struct Region(Vec<AtomicU64>);

impl Region {
    fn new() -> Self {
        Self((0..WORDS).map(|_| AtomicU64::new(0)).collect())
    }

    fn memory(&self, guarded: bool) -> UserMemory {
        // SAFETY: these are plain words, and each test keeps its region for as long as it copies.
        unsafe { UserMemory::new(self.0.as_ptr().expose_provenance(), WORDS * 8, guarded, None) }
    }
}

/// Runs `change` and `check` concurrently for a while. `change` gets the number of its iteration.
fn race(mut change: impl FnMut(u64) + Send, mut check: impl FnMut()) {
    let (end, is_under_way) = (Instant::now() + Duration::from_millis(40), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            is_under_way.store(true, Relaxed);
            (1..).take_while(|round| round % 64 != 0 || Instant::now() < end).for_each(&mut change);
        });
        while !is_under_way.load(Relaxed) || Instant::now() < end {
            (0..16).for_each(|_| check());
        }
    });
}

/// Every aligned word within `bytes`, which lie at `offset`, must hold one byte repeated.
fn assert_whole(offset: usize, bytes: &[u8]) {
    for width in [2, 4, 8] {
        let words = bytes.get(offset.next_multiple_of(width) - offset..).unwrap_or_default();
        for word in words.chunks_exact(width) {
            assert!(word.iter().all(|&byte| byte == word[0]), "{word:02x?} in {} at {offset}", bytes.len());
        }
    }
}

fn each_span(test: impl Fn(&Region, UserMemory, usize, usize)) {
    for (guarded, (offset, len)) in [false, true].into_iter().flat_map(|it| SPANS.map(|span| (it, span))) {
        let region = Region::new();
        test(&region, region.memory(guarded), offset, len);
    }
}

#[test]
fn every_offset_and_length_is_copied_exactly() {
    let pattern: Vec<u8> = (1..=200).collect();
    for guarded in [false, true] {
        for (offset, len) in (0..33).flat_map(|offset| (0..200).map(move |len| (offset, len))) {
            let region = Region::new();
            let (memory, mut all, mut part) = (region.memory(guarded), [0; 256], vec![0; len]);
            memory.write(offset as u64, &pattern[..len]).unwrap();
            memory.read(offset as u64, &mut part).unwrap();
            all[offset..][..len].copy_from_slice(&pattern[..len]);
            let found = region.0.iter().flat_map(|word| word.load(Relaxed).to_ne_bytes());
            assert!(found.take(256).eq(all) && part == pattern[..len], "{len} bytes at {offset}");
        }
    }
}

#[test]
fn a_guarded_copy_may_be_longer_than_a_packet() {
    let (region, mut read) = (vec![0u8; 20_000], vec![0; 19_990]);
    let pattern: Vec<_> = (0..read.len()).map(|at| (at % 251) as u8).collect();
    // SAFETY: these are plain bytes, which outlive their use.
    let memory = unsafe { UserMemory::new(region.as_ptr().expose_provenance(), region.len(), true, None) };
    memory.write(3, &pattern).and_then(|()| memory.read(3, &mut read)).unwrap();
    assert_eq!(read, pattern);
}

#[test]
fn a_placed_word_is_never_seen_half_written() {
    each_span(|region, memory, offset, len| {
        // A payload starts anywhere in its datagram.
        let payloads = [0x11, 0xee].map(|byte| vec![byte; len + 3]);
        let watched = [offset, offset + 8, offset + len / 2, offset + len - 1].map(|at| at / 8);
        race(
            |round| memory.write(offset as u64, &payloads[round as usize % 2][3..]).unwrap(),
            || {
                for word in watched {
                    let (start, end) = (offset.max(word * 8), (offset + len).min(word * 8 + 8));
                    let bytes = region.0[word].load(Relaxed).to_ne_bytes();
                    assert_whole(start, bytes.get(start - word * 8..end - word * 8).unwrap_or_default());
                }
            },
        );
    });
}

#[test]
fn an_unguarded_word_that_the_program_changes_is_read_whole() {
    let region = Region::new();
    let memory = region.memory(false);
    SPANS.into_iter().for_each(|(offset, len)| {
        let (words, mut read) = (&region.0[offset / 8..(offset + len).div_ceil(8)], vec![0; len + 3]);
        race(
            |round| words.iter().for_each(|word| word.store(round % 2 * u64::MAX, Relaxed)),
            || {
                memory.read(offset as u64, &mut read[3..]).unwrap();
                assert_whole(offset, &read[3..]);
            },
        );
    });
}

#[test]
fn the_last_word_lands_last() {
    for (guarded, words) in [(false, 2), (false, 512), (true, 2), (true, 512)] {
        let region = Region::new();
        let (memory, region) = (region.memory(guarded), &region.0[..words]);
        race(
            |round| memory.write(0, &round.to_ne_bytes().repeat(words)).unwrap(),
            || {
                let last = region[words - 1].load(Acquire);
                assert!(region.iter().rev().all(|word| word.load(Relaxed) >= last));
            },
        );
    }
}
