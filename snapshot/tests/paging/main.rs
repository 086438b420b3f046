//! Snapshots and the pager, against the real kernel. Needs root.

#![allow(clippy::unwrap_used)]

mod failures;
mod fixture;
mod restarts;
mod saving;
mod sharing;
