//! Two lock-free ring buffers of history entries: one for packets, and one for calls and all other events.
//!
//! The rings are separate because endless retries would otherwise overwrite the post that caused them.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use rxe_core::history::Event;

use super::{Callers, Entry};

/// An entry: its time, its event and its callers.
pub type Words = [u64; 7];
/// A cache line: the entry's number plus one, or zero while it is being written, and then the entry.
type Slot = [AtomicU64; 8];

/// A packet has no callers, so this word holds the call ring's count instead. That orders the two rings.
const ORDER: usize = 4;

pub(super) struct Rings<'a> {
    calls: EventRing<'a>,
    packets: EventRing<'a>,
}

struct EventRing<'a> {
    /// How many entries there have ever been.
    count: &'a AtomicU64,
    /// The length is a power of two.
    slots: &'a [Slot],
}

impl<'a> Rings<'a> {
    pub fn words_for(entries: u32) -> usize {
        2 * (1 + (entries as usize).next_power_of_two()) * size_of::<Slot>() / size_of::<u64>()
    }

    /// Returns `None` unless the length of `words` came from [`Self::words_for`].
    pub fn new(words: &'a [AtomicU64]) -> Option<Self> {
        let ring = |words: &'a [AtomicU64]| {
            let ([count, ..], slots) = words.as_chunks::<8>().0.split_first()?;
            slots.len().is_power_of_two().then_some(EventRing { count, slots })
        };
        let (calls, packets) = words.split_at(words.len() / 2);
        Some(Self { calls: ring(calls)?, packets: ring(packets)? })
    }

    #[inline(always)]
    pub fn push(&self, time: u64, event: [u64; Event::WORDS], [first, second, third]: Callers) {
        let (ring, first) = match Event::is_of_packets(&event) {
            true => (&self.packets, self.calls.count.load(Relaxed)),
            false => (&self.calls, first),
        };
        let number = ring.count.fetch_add(1, Relaxed);
        let [stamp, places @ ..] = &ring.slots[number as usize & (ring.slots.len() - 1)];
        stamp.store(0, Relaxed);
        fence(Release);
        macro_rules! store {
            ($($index:literal: $word:expr),*) => { $(places[$index].store($word, Relaxed);)* };
        }
        store!(0: time, 1: event[0], 2: event[1], 3: event[2], 4: first, 5: second, 6: third);
        stamp.store(number + 1, Release);
    }

    /// How many entries there have been, other than of packets.
    pub fn calls(&self) -> u64 {
        self.calls.count.load(Relaxed)
    }

    /// Returns the entries of both rings in order, and how many have been overwritten.
    pub fn read(&self) -> (Vec<Entry>, u64) {
        let calls = self.calls.read().map(|(number, words)| (2 * number + 1, words));
        let packets =
            self.packets.read().map(|(_, mut words)| (2 * std::mem::take(&mut words[ORDER]), words));
        let (mut calls, mut packets) = (calls.peekable(), packets.peekable());
        // Merged by hand, since the standard sort takes 4 KiB of a stack that may be small.
        let merged = std::iter::from_fn(|| {
            let next_call = calls.peek().map_or(u64::MAX, |&(order, _)| order);
            packets.next_if(|&(order, _)| order < next_call).or_else(|| calls.next())
        });
        let mut entries: Vec<Entry> = merged.filter_map(|(_, words)| words.try_into().ok()).collect();
        // Make the times monotonic: a thread may read the clock some time before it claims its slot.
        let mut latest = 0;
        for entry in &mut entries {
            latest = entry.time.max(latest);
            entry.time = latest;
        }
        (entries, self.calls.oldest() + self.packets.oldest())
    }
}

impl EventRing<'_> {
    fn oldest(&self) -> u64 {
        self.count.load(Relaxed).saturating_sub(self.slots.len() as u64)
    }

    /// Returns the entries with their numbers, skipping any that are being written.
    fn read(&self) -> impl Iterator<Item = (u64, Words)> {
        (self.oldest()..u64::MAX).take(self.slots.len()).filter_map(|number| {
            let [stamp, places @ ..] = &self.slots[number as usize & (self.slots.len() - 1)];
            let is_whole = || stamp.load(Acquire) == number + 1;
            let words = is_whole().then(|| places.each_ref().map(|place| place.load(Relaxed)))?;
            fence(Acquire);
            is_whole().then_some((number, words))
        })
    }
}

impl From<Entry> for Words {
    fn from(Entry { time, event, callers: [first, second, third] }: Entry) -> Self {
        let [head, wr_id, numbers] = event.words();
        [time, head, wr_id, numbers, first, second, third]
    }
}

impl TryFrom<Words> for Entry {
    type Error = &'static str;

    fn try_from([time, head, wr_id, numbers, callers @ ..]: Words) -> Result<Self, Self::Error> {
        let event = Event::from_words([head, wr_id, numbers]).ok_or("an event is of a later version")?;
        Ok(Self { time, event, callers })
    }
}

#[cfg(test)]
mod tests {
    use rxe_core::history::{Packets, What};
    use rxe_core::wire::{Body, Header, Service};
    use rxe_core::{Psn, Qpn};

    use super::*;

    fn memory(entries: u32) -> Vec<AtomicU64> {
        (0..Rings::words_for(entries)).map(|_| 0.into()).collect()
    }

    fn event(wr_id: u64, what: What) -> [u64; Event::WORDS] {
        Event { qpn: Qpn::new(7), wr_id, what }.words()
    }

    #[test]
    fn packets_keep_their_place_and_write_over_nothing_but_packets() {
        let packet =
            What::Sent(Packets::new(&Header::new(Service::Rc, Qpn::new(7), Psn::new(0), Body::Cnp), 1));
        let memory = memory(3);
        let rings = Rings::new(&memory).unwrap();
        for number in 0..100 {
            let what = if [0, 97].contains(&number) { What::Retired } else { packet };
            rings.push(100 - number, event(number, what), Callers::default());
        }
        let (entries, forgotten) = rings.read();
        assert_eq!(Vec::from_iter(entries.iter().map(|entry| entry.event.wr_id)), [0, 95, 96, 97, 98, 99]);
        assert!(entries.iter().all(|entry| entry.time == 100 && entry.callers == [0; 3]));
        assert_eq!(forgotten, 94);
    }

    #[test]
    fn a_reader_never_gets_half_of_an_entry() {
        let memory = memory(4);
        let rings = Rings::new(&memory).unwrap();
        std::thread::scope(|scope| {
            let writer =
                scope.spawn(|| (0..300_000).for_each(|n| rings.push(n, event(n, What::Retired), [n; 3])));
            while !writer.is_finished() {
                rings.read().0.iter().for_each(|entry| assert_eq!(entry.callers, [entry.event.wr_id; 3]));
            }
        });
        assert_eq!(rings.read().0.len(), 4);
    }
}
