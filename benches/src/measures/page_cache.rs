//! Whether a guest keeps its own copy of the files that it reads from layers.

use anyhow::{Result, bail};

use super::{MIB, meminfo_field, verdict};
use crate::contenders::Dsec;
use crate::process;

/// Large programs and thousands of small modules: a file's tail can be cached when its body is not.
const DIRECTORIES: &str = "/usr/bin /usr/lib/python3 /usr/lib/python3.*";

/// A guest that caches what it reads grows by all of it. This much is noise and metadata.
const TOLERANCE: f64 = 0.02;

/// Needs the image `debian` in the daemon's store.
pub fn measure(dsec: &Dsec) -> Result<()> {
    let read = format!("find {DIRECTORIES} -type f -exec cat {{}} + | wc -c");
    let script = format!("cat /proc/meminfo; echo =; {read}; echo =; cat /proc/meminfo");
    let output = process::run(dsec.sandbox("run", "debian").args(["--", "sh", "-c", &script]))?;
    let [before, bytes, after] = output.split('=').collect::<Vec<_>>()[..] else {
        bail!("the guest printed {output:?}");
    };
    let growth = |name| anyhow::Ok(meminfo_field(after, name)? - meminfo_field(before, name)?);
    let (cached, buffers) = (growth("Cached")?, growth("Buffers")?);
    let read = bytes.trim().parse::<f64>()? / MIB;

    println!("Growth of the guest's caches on reading every file in {DIRECTORIES} of Debian.\n");
    println!("| MiB read | Cached, MiB | Buffers, MiB | Cached / read | Target |");
    println!("|--:|--:|--:|--:|---|");
    let ratio = cached / read;
    let outcome = verdict(ratio <= TOLERANCE);
    println!("| {read:.1} | {cached:.2} | {buffers:.2} | {ratio:.3} | {TOLERANCE}: {outcome} |\n");
    Ok(())
}
