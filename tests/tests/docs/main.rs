//! The manual: its links lead somewhere, and the tutorial's commands print what it shows.

mod links;
mod markdown;
mod tutorial;
