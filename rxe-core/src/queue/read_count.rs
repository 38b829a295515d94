//! How many READs and atomics a card would have in flight for a send queue.
//!
//! A program that keeps fewer in flight than `max_rd_atomic` may have a peer with just that many
//! slots. So the pieces of a long READ may take only as many slots as the program's own requests would.

use std::collections::VecDeque;

#[derive(Default)]
pub(super) struct ReadCount {
    posted: u64,
    finished: u64,
    /// Each unfinished request with a fence: its number, and `posted` before it.
    fences: VecDeque<(u64, u64)>,
}

impl ReadCount {
    #[inline]
    pub fn post(&mut self, number: u64, wants_response: bool, is_fenced: bool) {
        if is_fenced {
            self.fences.push_back((number, self.posted));
        }
        self.posted += u64::from(wants_response);
    }

    #[inline]
    pub fn finish(&mut self, number: u64, wants_response: bool) {
        self.fences.pop_front_if(|(fence, _)| *fence == number);
        self.finished += u64::from(wants_response);
    }

    /// Returns the number of unfinished READs and atomics before the first fence that follows the request
    /// `number`.
    #[inline]
    pub fn unfenced(&self, number: u64) -> u64 {
        let fence = self.fences.get(self.fences.partition_point(|&(fence, _)| fence <= number));
        fence.map_or(self.posted, |&(_, before)| before) - self.finished
    }
}

#[test]
fn reads_behind_a_fence_do_not_count() {
    let mut count = ReadCount::default();
    for (number, (wants_response, is_fenced)) in
        (0..).zip([(true, false), (true, false), (false, true), (true, false)])
    {
        count.post(number, wants_response, is_fenced);
    }
    assert_eq!(count.unfenced(0), 2);
    count.finish(0, true);
    assert_eq!(count.unfenced(1), 1);
    count.finish(1, true);
    assert_eq!(count.unfenced(3), 1);
}
