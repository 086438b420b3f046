//! Snapshots and the pager, against the real kernel. Needs root.

#![allow(clippy::unwrap_used)]

mod failures;
mod fixture;
mod increments;
mod machine;
mod restarts;
mod saving;
mod sharing;
