//! The time to take a snapshot.

use std::time::Instant;

use anyhow::Result;
use dsec_protocol::{ByteSize, SandboxId};

use super::SETTLING;
use crate::contenders::QemuGuest;
use crate::host;
use crate::measures::ratios::{interleave, millis, print_header, print_row};
use crate::trainer::Trainer;

const DIRTY: &str = "busybox dd if=/dev/urandom of=/dev/shm/dirty bs=1M count=16 conv=notrunc 2>&-";

/// `dd` holds its block for as long as the pipe is full.
const FILL: &str = "busybox mkfifo /filled; \
    busybox dd if=/dev/urandom bs=512M count=1 iflag=fullblock | \
    (busybox head -c 1 >/filled; busybox sleep 1d) & busybox cat /filled >/tmp/byte";

pub fn compare(trainer: &Trainer, samples: u32) -> Result<()> {
    println!("From the call until the snapshot is flushed to disk, after the guest has rewritten");
    println!("16 MiB with random bytes. QEMU stops its guest and migrates it to a file, leaving");
    println!("out pages of zeros. Medians of {samples}, interleaved, after one warm-up each.");
    print_header("ms", "Ours", "Against");

    let time_ours = |id: &SandboxId| {
        trainer.sh(id, DIRTY)?;
        SETTLING.wait()?;
        let began = Instant::now();
        trainer.snapshot(id).map(|_| millis(began.elapsed()))
    };
    let ours = [trainer.create(None, ByteSize::gib(4))?, trainer.create(None, ByteSize::gib(1))?];
    interleave(1, |which| time_ours(&ours[which]))?;
    print_row("4 GiB, against 1 GiB", interleave(samples, |which| time_ours(&ours[which]))?, 1.5);
    trainer.remove(&ours[0])?;

    let mut qemu = QemuGuest::boot(&host::fixture("DSEC_KERNEL")?, 1024)?;
    for (name, set_up) in [("little else in it", "true"), ("half full", FILL)] {
        trainer.sh(&ours[1], set_up)?;
        qemu.sh(set_up)?;
        let mut time = |which| {
            if which == 0 {
                return time_ours(&ours[1]);
            }
            qemu.sh(DIRTY)?;
            SETTLING.wait()?;
            qemu.save(&tempfile::tempfile_in("/var/tmp")?).map(millis)
        };
        interleave(1, &mut time)?;
        print_row(&format!("1 GiB, {name}, against QEMU"), interleave(samples, time)?, 0.1);
    }
    Ok(())
}
