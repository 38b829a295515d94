//! A bounded, lossless, resizable completion queue.
