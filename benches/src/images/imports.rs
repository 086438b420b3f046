//! The time to import an image.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use super::layout::Layout;
use super::stores::Store;
use super::{IMAGE, SETTLING, new_host};
use crate::measures::ratios::{millis, print_header, print_row};
use crate::process;

/// The most of umoci's time that an import may take.
const TARGET: f64 = 1.0;

pub struct Round {
    pub local: Duration,
    pub shared: Duration,
    pub umoci: Duration,
}

/// Has a new host import the image into `store`, or else into its own.
pub fn time(dsec: &Path, layout: &Layout, store: Option<&Store>) -> Result<Duration> {
    let host = new_host(dsec, store)?;
    layout.warm()?;
    rustix::fs::sync();
    SETTLING.wait()?;
    process::time_to_exit(host.dsec(&["image", "import"]).arg(&layout.path).arg(IMAGE))
}

pub fn print(rounds: &[Round]) {
    println!("From an OCI layout in the page cache into an empty store. An import ends with its");
    println!(
        "data on disk, and umoci with its data in the page cache. Medians of {}.",
        rounds.len()
    );
    print_header("ms", "dsec image import", "umoci unpack");
    let series = |of: fn(&Round) -> Duration| rounds.iter().map(of).map(millis).collect();
    print_row("Local store", [series(|it| it.local), series(|it| it.umoci)], TARGET);
    print_row("Shared directory", [series(|it| it.shared), series(|it| it.umoci)], TARGET);
    println!();
}
